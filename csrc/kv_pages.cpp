#include "kv_pages.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace foretell {
namespace {

// Pages kept behind a window: at least 64 tokens can then be taken back, which covers the end of a
// prompt or an answer that a chat template writes differently in the next turn.
constexpr int kRollbackPages = 2;
// Pages that one pass over a chunk of prompt may touch.
constexpr int kPassPages = 4;

int pages_for(int slots) { return round_up(slots, kPage) / kPage; }

template <class Stored>
void copy_slot_as(const Head& head, int from, uint8_t* page, int to) {
  auto* source = reinterpret_cast<const Stored*>(head.pages[from / kPage] + head.offset);
  auto* target = reinterpret_cast<Stored*>(page + head.offset);
  from %= kPage;
  to %= kPage;
  for (int d = 0; d < head.dim; ++d) target[d * kPage + to] = source[d * kPage + from];
  std::copy_n(source + (kPage + from) * head.width, head.width, target + (kPage + to) * head.width);
  for (int scale = 0; sizeof(Stored) == 1 && scale < 2; ++scale) {
    size_t at = 2 * kPage * head.width + scale * kPage * sizeof(float);
    std::memcpy(target + at + to * sizeof(float), source + at + from * sizeof(float),
                sizeof(float));
  }
}

// `page` is the one that holds the slot `to`.
void copy_slot(const Head& head, int from, uint8_t* page, int to) {
  if (head.format == Format::f32) copy_slot_as<float>(head, from, page, to);
  else if (head.format == Format::f16) copy_slot_as<uint16_t>(head, from, page, to);
  else copy_slot_as<int8_t>(head, from, page, to);
}

}  // namespace

int KVPages::add_heads(int count, int dim) {
  require(is_size(heads_.size() + count), "the number of heads is out of range");
  int first = int(heads_.size()), width = round_up(dim, kWidestVector);
  for (int i = 0; i < count; ++i) {
    heads_.push_back({nullptr, page_bytes_, dim, width, format});
    size_t vector =
        format == Format::int8 ? width + sizeof(float) : width * (format == Format::f32 ? 4 : 2);
    page_bytes_ += 2 * kPage * vector;
  }
  return first;
}

bool KVPages::has_heads(int first, int count, int dim) const {
  return first + count <= int(heads_.size()) &&
         std::all_of(&heads_[first], &heads_[first] + count,
                     [&](const Head& head) { return head.dim == dim; });
}

Head KVPages::head(int index) const {
  Head head = heads_[index];
  head.pages = addresses_.data();
  return head;
}

size_t KVPages::bytes() const { return page_bytes_ * pages_held(); }

size_t KVPages::growth(int begin, int end) const {
  int fresh = 0;
  for (int page = begin / kPage; page < pages_for(end); ++page) {
    fresh += page >= int(pages_.size()) || pages_[page].use_count() != 1;
  }
  if (!window) return page_bytes_ * fresh;
  // Pages are freed behind the window as it moves.
  int unfilled = std::max(0, pages_for(window) + kRollbackPages - pages_held());
  return page_bytes_ * std::min(fresh, unfilled + kPassPages);
}

void KVPages::reserve(int begin, int end) {
  size_t count = std::max<size_t>(pages_.size(), pages_for(end));
  addresses_.resize(count);
  pages_.resize(count);
  for (int page = begin / kPage; page < pages_for(end); ++page) {
    if (pages_[page].use_count() == 1) continue;
    auto fresh = std::make_shared<CountedBuffer>(page_bytes_, ledger_);
    if (pages_[page]) std::memcpy(fresh->data(), pages_[page]->data(), page_bytes_);
    addresses_[page] = fresh->data();
    pages_[page] = std::move(fresh);
  }
}

void KVPages::keep(Processor& processor, int length, const std::vector<int>& path) {
  int count = int(path.size()), in_place = 0;
  while (in_place < count && path[in_place] == in_place) ++in_place;
  if (in_place == count) return;
  reserve(length + in_place, length + count);
  processor.pool.run(int(heads_.size()), [&](int index, int) {
    for (int i = in_place; i < count; ++i) {
      copy_slot(head(index), length + path[i], addresses_[(length + i) / kPage], length + i);
    }
  });
}

int KVPages::reusable(int length) const {
  if (!window) return length;
  for (int page = pages_for(length) - 1; page >= 0; --page) {
    if ((page + 1) * kPage <= length + 1 - window) break;  // the next token sees no further back
    if (!pages_[page]) length = page * kPage;
  }
  return length;
}

void KVPages::checkpoint(int length) {
  if (window && (checkpoints_.empty() || checkpoints_.back() < length)) {
    checkpoints_.push_back(length);
  }
}

// One spare page stays, or a tree that crosses into it would allocate it anew every round.
void KVPages::truncate(int length) {
  pages_.resize(std::min<size_t>(pages_.size(), pages_for(length) + 1));
  addresses_.resize(pages_.size());
  while (!checkpoints_.empty() && checkpoints_.back() > length) checkpoints_.pop_back();
  for (int page = 0; page < first_needed(length); ++page) {
    auto needs = [&](int saved) { return first_needed(saved) <= page && page < pages_for(saved); };
    if (std::any_of(checkpoints_.begin(), checkpoints_.end(), needs)) continue;
    if (std::any_of(pins.begin(), pins.end(), needs)) continue;
    pages_[page] = nullptr;
    addresses_[page] = nullptr;
  }
}

std::unique_ptr<State> KVPages::fork(int length) const {
  auto copy = std::make_unique<KVPages>(*this);
  copy->pages_.resize(pages_for(length));
  copy->addresses_.resize(pages_for(length));
  copy->checkpoints_.clear();
  return copy;
}

std::vector<int> KVPages::blocks(int length) const {
  std::vector<int> begins;
  int first = window ? std::max(0, length + 1 - window) / kPage : 0;
  for (int page = std::min(first, (length - 1) / kPage); page < pages_for(length); ++page) {
    begins.push_back(page * kPage);
  }
  return begins;
}

void KVPages::copy_block(int begin, int length, uint8_t* out) const {
  if (begin >= length || !pages_[begin / kPage]) return;
  if (begin + kPage <= length)
    return void(std::memcpy(out, addresses_[begin / kPage], page_bytes_));
  for (size_t index = 0; index < heads_.size(); ++index) {
    for (int slot = begin; slot < length; ++slot) copy_slot(head(int(index)), slot, out, slot);
  }
}

void KVPages::adopt_block(int begin, std::shared_ptr<CountedBuffer> memory) {
  size_t page = begin / kPage, count = std::max(pages_.size(), page + 1);
  addresses_.resize(count);
  pages_.resize(count);
  addresses_[page] = memory->data();
  pages_[page] = std::move(memory);
}

int KVPages::pages_held() const {
  return int(pages_.size() - std::count(pages_.begin(), pages_.end(), nullptr));
}

int KVPages::first_needed(int length) const {
  return window ? pages_for(length) - pages_for(window) - kRollbackPages : 0;
}

}  // namespace foretell
