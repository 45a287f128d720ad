// The rows of one forward pass: the new nodes of every sequence, one sequence after another.
#pragma once

#include <map>

#include "cache.h"
#include "norm.h"
#include "rope.h"

namespace foretell {

// New nodes for one cache. A parent counts from the cache's first pending node; -1 makes a root.
struct Step {
  Cache* cache;
  std::vector<int> parents;
  int scored;  // how many of the last nodes need logits
};

struct Node {
  Cache* cache;
  int index;                // its row as the pass began
  int slot, trunk;          // its ancestors lie in the first `trunk` slots,
  std::vector<int> branch;  // and then in these, which end with its own
  bool scored;
  int last;  // the last slot of its cache that the pass may read

  int pending() const { return slot - cache->length(); }  // its place among the pending nodes
  int position() const { return trunk + int(branch.size()) - 1; }
};

class Batch {
 public:
  // Makes room in the caches. The caller holds the processor's lock.
  // With `read_only`, each node sees just the kept tokens, and the caches stay as they are.
  Batch(Processor&, const std::vector<Step>&, bool read_only);

  int rows() const { return int(nodes.size()); }
  // The cosines and sines of each node, by its index. Layers that share a Rope share this.
  Rows angles(const Rope&);
  // Leaves the nodes pending in their caches.
  void finish();

  Processor& processor;
  std::vector<Node> nodes;
  std::map<const Cache*, std::vector<int>> parents;  // of each one's pending nodes, old and new
  int slots = 0;                                     // in the longest cache

 private:
  void add(const Step&);

  const std::vector<Step>& steps_;
  const bool read_only_;
  std::map<const Rope*, std::vector<float>> angles_;
};

}  // namespace foretell
