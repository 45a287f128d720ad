// One sequence's KV cache and recurrent state.
//
// The first length() tokens are kept. The nodes of a tree follow as pending, in the order in which
// they were run, until keep() chooses a path among them.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace foretell {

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

 protected:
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
  // Drops the pending nodes and all but the first `length` tokens.
  void truncate(int length);
  // A second cache that starts with this one's first `length` tokens.
  std::unique_ptr<Cache> fork(int length) const;
  // The positions that new nodes with these parents would have.
  std::vector<int> positions(const std::vector<int>& parents) const;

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
