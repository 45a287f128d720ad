// One sequence's KV cache and recurrent state.
//
// The first length() tokens are kept. The nodes of a tree follow as pending, in the order in which
// they were run, until keep() chooses a path among them.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace foretell {

// A block of a cache that can be stored by itself: the keys and values of the page that starts at
// the position `begin`, or the recurrent state there. It depends on no later token.
struct CacheBlock {
  int state, begin;
  std::shared_ptr<CountedBuffer> memory;
};

// One kind of mixer's part of a cache. The cache checks every argument and holds the lock.
class State {
 public:
  virtual ~State() = default;

  virtual size_t bytes() const = 0;
  // What this state and all that were forked from one empty state hold. Shared memory counts once.
  size_t total_bytes() const { return *ledger_; }
  // The most bytes that filling slots [begin, end), over any number of passes, would add to that.
  virtual size_t growth(int begin, int end) const = 0;
  // Makes room for the pending nodes in slots [begin, end).
  virtual void reserve(int begin, int end) = 0;
  // Puts a path of the pending nodes after the `length` kept tokens. A truncate follows.
  virtual void keep(Processor&, int length, const std::vector<int>& path) = 0;
  // The most tokens, up to `length`, that it can be cut back to.
  virtual int reusable(int length) const = 0;
  // Keeps the present `length` reusable, however far the sequence goes on.
  virtual void checkpoint(int length) = 0;
  virtual void truncate(int length) = 0;
  virtual std::unique_ptr<State> fork(int length) const = 0;

  // Where the blocks begin that it needs to go on after `length` tokens.
  virtual std::vector<int> blocks(int length) const = 0;
  virtual size_t block_bytes() const = 0;
  // Writes what a block holds of the `length` kept tokens, and nothing else.
  virtual void copy_block(int begin, int length, uint8_t* out) const = 0;
  virtual void adopt_block(int begin, std::shared_ptr<CountedBuffer>) = 0;

  std::vector<int> pins;  // lengths that stay reusable once they are, whatever else must go

 protected:
  friend class Cache;

  Ledger ledger_ = std::make_shared<std::atomic<size_t>>(0);
};

using States = std::vector<std::unique_ptr<State>>;

class Cache {
 public:
  // `blank` has a decoder's empty states, and tells its caches from another's.
  Cache(std::shared_ptr<Processor>, std::shared_ptr<const States> blank);
  Cache(const Cache&) = delete;

  int length() const { return length_; }
  int pending() const { return pending_; }
  size_t bytes() const { return bytes_; }

  // The most bytes that it would allocate to hold `length` tokens and pending nodes.
  size_t growth(int length) const;
  // Keeps a path of pending nodes, from a root downwards, and drops the other pending nodes.
  void keep(const std::vector<int>& path);
  // The most tokens, up to `length`, that truncate() and fork() accept.
  int reusable(int length) const;
  // Keeps the present length reusable, however far the sequence goes on.
  void checkpoint();
  // Names the lengths that matter most, in place of any named before. A window keeps what they
  // need, and checkpoints there are never dropped for others.
  void pin(const std::vector<int>& lengths);
  // Drops the pending nodes and all but the first `length` tokens.
  void truncate(int length);
  // A second cache that starts with this one's first `length` tokens.
  std::unique_ptr<Cache> fork(int length) const;
  // The positions that new nodes with these parents would have.
  std::vector<int> positions(const std::vector<int>& parents) const;

  // The state and the beginning of each block that it needs to go on after `length` tokens, apart
  // from those that the first `held` tokens fill.
  std::vector<std::pair<int, int>> blocks(int length, int held) const;
  std::vector<size_t> block_bytes() const;  // for each state
  // A copy, with zeros for all but kept tokens. It waits for no pass, so this cache may be in none.
  CacheBlock block(int state, int begin) const;
  // Goes on to `length` tokens, with the blocks that it lacks.
  void restore(int length, const std::vector<CacheBlock>&);

  State& state(int index) { return *states_[index]; }

  const std::shared_ptr<Processor> processor;
  const std::shared_ptr<const States> blank;

 private:
  friend class Batch;

  std::vector<int> pending_with(const std::vector<int>& parents) const;
  int common_reusable(int length) const;
  void cut(int length);
  void count_bytes();

  States states_;
  std::vector<int> parents_;                 // of the pending nodes; -1 is the last kept token
  std::atomic<int> length_{0}, pending_{0};  // read without the lock
  std::atomic<size_t> bytes_{0};             // likewise
};

}  // namespace foretell
