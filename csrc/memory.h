// Zeroed memory straight from the system, so that releasing it gives it back at once.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "platform.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

namespace foretell {

class Buffer {
 public:
  Buffer() = default;

  explicit Buffer(size_t size) : mapping_(platform::map(size)), size_(size) {
    ASAN_POISON_MEMORY_REGION(mapping_.start, mapping_.span);
    ASAN_UNPOISON_MEMORY_REGION(data(), size);
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(size_, other.size_);
    return *this;
  }

  ~Buffer() {
    if (!mapping_.start) return;
    ASAN_UNPOISON_MEMORY_REGION(mapping_.start, mapping_.span);
    platform::unmap(mapping_);
  }

  uint8_t* data() const { return mapping_.data; }
  size_t size() const { return size_; }

  // For scratch: room for `count` items, with the old contents lost if it has to grow.
  template <class Item>
  Item* room_for(size_t count) {
    if (count * sizeof(Item) > size_) *this = Buffer(count * sizeof(Item) * 5 / 4);
    return reinterpret_cast<Item*>(data());
  }

 private:
  platform::Mapping mapping_;
  size_t size_ = 0;
};

// Hands out weights one after another. Small matrices then share huge pages, and a prefetch that
// runs past the end of one finds the next.
class Arena {
 public:
  // Zeroed. Releasing it gives back its whole pages at once, and the rest with its neighbours.
  std::shared_ptr<uint8_t> allocate(size_t size) {
    std::shared_ptr<Buffer> slab = slab_.lock();
    if (!slab || size > slab->size() - used_) {
      size_t grown = slab ? std::min(2 * slab->size(), kLargestSlab) : kSmallestSlab;
      slab_ = slab = std::make_shared<Buffer>(std::max(size, grown));
      used_ = 0;
      ASAN_POISON_MEMORY_REGION(slab->data(), slab->size());
    }
    uint8_t* start = slab->data() + used_;
    used_ = std::min(slab->size(), used_ + (size / kLine + 1) * kLine);
    ASAN_UNPOISON_MEMORY_REGION(start, size);
    return {start, [slab, size](uint8_t* own) { platform::discard(own, size); }};
  }

 private:
  static constexpr size_t kSmallestSlab = 1 << 20, kLargestSlab = 256 << 20, kLine = 64;

  std::weak_ptr<Buffer> slab_;
  size_t used_ = 0;
};

// The bytes that some buffers hold between them.
using Ledger = std::shared_ptr<std::atomic<size_t>>;

struct CountedBuffer : Buffer {
  CountedBuffer(size_t size, Ledger ledger) : Buffer(size), ledger(std::move(ledger)) {
    *this->ledger += size;
  }
  ~CountedBuffer() { *ledger -= size(); }

  const Ledger ledger;
};

}  // namespace foretell
