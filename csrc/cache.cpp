#include "cache.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace foretell {
namespace {

int pages_for(int slots) { return round_up(slots, kPage) / kPage; }

template <class Stored>
void move_slot(const Head& head, int from, int to) {
  auto* source = reinterpret_cast<const Stored*>(head.pages[from / kPage] + head.offset);
  auto* target = reinterpret_cast<Stored*>(head.pages[to / kPage] + head.offset);
  from %= kPage;
  to %= kPage;
  for (int d = 0; d < head.dim; ++d) target[d * kPage + to] = source[d * kPage + from];
  std::copy_n(source + (kPage + from) * head.width, head.width, target + (kPage + to) * head.width);
}

}  // namespace

int CacheLayout::width() const { return round_up(dim, kWidestVector); }

Head Cache::head(int layer, int index) const {
  size_t offset = (size_t(layer) * layout.heads + index) * layout.head_bytes();
  return {addresses_.data(), offset, layout.dim, layout.width(), layout.wide};
}

void Cache::make_writable(int begin, int end) {
  for (size_t page = begin / kPage; page < size_t(pages_for(end)); ++page) {
    if (page < pages_.size() && pages_[page].use_count() == 1) continue;
    auto fresh = std::make_shared<Buffer>(layout.page_bytes());
    if (page < pages_.size()) std::memcpy(fresh->data(), pages_[page]->data(), fresh->size());
    addresses_.resize(std::max(addresses_.size(), page + 1));
    pages_.resize(addresses_.size());
    addresses_[page] = fresh->data();
    pages_[page] = std::move(fresh);
    page_count_ = int(pages_.size());
  }
}

// One spare page stays, or a tree that crosses into it would allocate it anew every round.
void Cache::drop_after(int length) {
  page_count_ = std::min(int(pages_.size()), pages_for(length) + 1);
  pages_.resize(page_count_);
  addresses_.resize(page_count_);
  parents_.clear();
  pending_ = 0;
  length_ = length;
}

void Cache::keep(const std::vector<int>& path) {
  std::lock_guard lock(processor->mutex);
  int count = int(path.size()), in_place = 0, start = length_;
  for (int i = 0; i < count; ++i) {
    require(path[i] >= 0 && path[i] < pending_ && parents_[path[i]] == (i ? path[i - 1] : -1),
            "the nodes to keep are not a path from a root");
    in_place += path[i] == i;
  }
  if (in_place < count) {
    make_writable(start + in_place, start + count);
    auto move = layout.wide ? move_slot<float> : move_slot<uint16_t>;
    processor->pool.run(layout.layers * layout.heads, [&](int index, int) {
      Head own = head(index / layout.heads, index % layout.heads);
      for (int i = in_place; i < count; ++i) move(own, start + path[i], start + i);
    });
  }
  drop_after(start + count);
}

void Cache::truncate(int length) {
  std::lock_guard lock(processor->mutex);
  require(length >= 0 && length <= length_, "the cache does not hold that many tokens");
  drop_after(length);
}

std::unique_ptr<Cache> Cache::fork(int length) const {
  std::lock_guard lock(processor->mutex);
  require(length >= 0 && length <= length_, "the cache does not hold that many tokens");
  auto copy = std::make_unique<Cache>(processor, layout);
  copy->pages_.assign(pages_.begin(), pages_.begin() + pages_for(length));
  copy->addresses_.assign(addresses_.begin(), addresses_.begin() + pages_for(length));
  copy->drop_after(length);
  return copy;
}

}  // namespace foretell
