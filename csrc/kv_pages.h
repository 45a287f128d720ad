// The paged KV cache: keys and values, in pages that are allocated on use and copied only on write.
//
// A kept token lies in the slot of its position, and pending nodes follow. All the layers that have
// one window share their pages, which are then large enough to be huge pages. A page is freed once
// the window has left it behind.
#pragma once

#include "cache.h"

namespace foretell {

class KVPages : public State {
 public:
  // `window` is how many positions a query sees, or 0 for all.
  KVPages(int window, Format format) : window(window), format(format) {}

  // Adds a layer's heads to every page, before any is allocated. Returns the first one's index.
  int add_heads(int count, int dim);
  // Whether there are `count` heads of this size from `first` on.
  bool has_heads(int first, int count, int dim) const;
  Head head(int index) const;

  size_t bytes() const override;
  size_t growth(int begin, int end) const override;
  void reserve(int begin, int end) override;
  void keep(Processor&, int length, const std::vector<int>& path) override;
  int reusable(int length) const override;
  void checkpoint(int length) override;
  void truncate(int length) override;
  std::unique_ptr<State> fork(int length) const override;
  std::vector<int> blocks(int length) const override;
  size_t block_bytes() const override { return page_bytes_; }
  void copy_block(int begin, int length, uint8_t* out) const override;
  void adopt_block(int begin, std::shared_ptr<CountedBuffer>) override;

  const int window;
  const Format format;

 private:
  int first_needed(int length) const;
  int pages_held() const;

  std::vector<Head> heads_;  // without their pages
  size_t page_bytes_ = 0;
  std::vector<std::shared_ptr<CountedBuffer>> pages_;  // null where the window has passed
  std::vector<uint8_t*> addresses_;                    // of pages_, as the kernels take them
  std::vector<int> checkpoints_;                       // lengths, in rising order
};

}  // namespace foretell
