// Zeroed memory straight from the system, so that releasing it gives it back at once.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>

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

  explicit Buffer(size_t size) : size_(size) {
    void* mapped = mmap(nullptr, span(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    mapped_ = data_ = static_cast<uint8_t*>(mapped);
#ifdef MADV_HUGEPAGE
    if (size >= kHugePage) {
      data_ += -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
      madvise(data_, size, MADV_HUGEPAGE);
    }
#endif
    ASAN_POISON_MEMORY_REGION(mapped_, span());
    ASAN_UNPOISON_MEMORY_REGION(data_, size);
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(mapped_, other.mapped_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }

  ~Buffer() {
    if (!mapped_) return;
    ASAN_UNPOISON_MEMORY_REGION(mapped_, span());
    munmap(mapped_, span());
  }

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // For scratch: room for `count` items, with the old contents lost if it has to grow.
  template <class Item>
  Item* room_for(size_t count) {
    if (count * sizeof(Item) > size_) *this = Buffer(count * sizeof(Item) * 5 / 4);
    return reinterpret_cast<Item*>(data_);
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  static constexpr size_t kGuard =
      64;  // bytes past the end, in which AddressSanitizer sees overruns

  size_t span() const { return size_ + (size_ >= kHugePage ? kHugePage : kGuard); }

  uint8_t *mapped_ = nullptr, *data_ = nullptr;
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
    return {start, [slab, size](uint8_t* own) {
              size_t page = getpagesize(), before = -reinterpret_cast<uintptr_t>(own) % page;
              if (size > before)
                madvise(own + before, (size - before) / page * page, MADV_DONTNEED);
            }};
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
