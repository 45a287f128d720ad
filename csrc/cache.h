// One sequence's keys and values, in pages that are allocated on use and copied only on write.
//
// The first length() slots hold kept tokens, each in the slot of its position. Pending tree nodes
// follow in the order in which they were run.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace foretell {

struct CacheLayout {
  int layers, heads, dim;
  bool wide;  // f32 rather than f16

  int width() const;
  size_t head_bytes() const { return size_t(2) * kPage * width() * (wide ? 4 : 2); }
  size_t page_bytes() const { return head_bytes() * layers * heads; }

  bool operator==(const CacheLayout& other) const {
    return layers == other.layers && heads == other.heads && dim == other.dim && wide == other.wide;
  }
};

class Cache {
 public:
  Cache(std::shared_ptr<Processor> processor, CacheLayout layout)
      : processor(std::move(processor)), layout(layout) {}

  int length() const { return length_; }
  int pending() const { return pending_; }
  size_t bytes() const { return page_count_ * layout.page_bytes(); }

  // Keeps a path of pending nodes, from a root downwards, and drops the other pending nodes.
  void keep(const std::vector<int>& path);
  // Drops the pending nodes and all but the first `length` tokens.
  void truncate(int length);
  // A second cache that starts with this one's first `length` tokens.
  std::unique_ptr<Cache> fork(int length) const;

  const std::shared_ptr<Processor> processor;
  const CacheLayout layout;

 private:
  friend class Pass;

  void make_writable(int begin, int end);
  void drop_after(int length);
  Head head(int layer, int index) const;

  std::vector<std::shared_ptr<Buffer>> pages_;
  std::vector<uint8_t*> addresses_;  // of pages_, as the kernels take them
  std::vector<int> parents_;         // of the pending nodes; -1 is the last kept token
  std::atomic<int> length_{0}, pending_{0}, page_count_{0};  // read without the lock
};

}  // namespace foretell
