// A mixture of feed-forward experts.
//
// A pass reads each chosen expert once for all its rows. A row's experts are summed in the order of
// its own scores, so what other rows chose changes no bit.
#pragma once

#include "projection.h"

namespace foretell {

// It is gated if `in` is twice as wide as `out` takes.
struct Expert {
  Projection in, out;
};

struct Routing {
  int active;                 // experts for each row; of two with one score, the lower index
  bool sigmoid;               // of each logit, rather than a softmax over them
  bool normalize;             // the chosen experts' weights to a sum of 1
  std::vector<float> biases;  // added to the scores for choosing, and not to the weights
  std::vector<float> scales;  // of each expert's weight
  float epsilon;              // added to the sum by which they are normalized
};

class Experts {
 public:
  Experts(std::vector<Expert>, Activation, Routing);

  int count() const { return int(experts_.size()); }
  int hidden() const { return experts_[0].in.inputs(); }

  // `logits` are the router's. `out` may be `in`.
  void apply(Processor&, Multiplier&, Buffer& scratch, int rows, Rows logits, Rows in,
             Rows out) const;

 private:
  struct Choice {
    int expert;
    float weight;
    int slot;  // its row among all the choices, sorted by expert
  };

  void choose(float* scores, Choice*) const;

  std::vector<Expert> experts_;
  Activation activation_;
  Routing routing_;
};

}  // namespace foretell
