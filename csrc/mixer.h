// The part of a layer that carries information from earlier tokens to later ones.
#pragma once

#include "batch.h"

namespace foretell {

// Where a layer's memory lies: in which of a cache's states, and where within it.
struct Place {
  int state, index;
};

// Immutable. What it keeps of a sequence is a State in that sequence's cache.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // The widths of a row before and after it.
  virtual int inputs() const = 0;
  virtual int outputs() const = 0;

  // Adds what it needs to a decoder's empty states. `earlier` are the places of the layers before.
  virtual Place claim(States&, const std::vector<Place>& earlier) const = 0;
  // Whether write() changes the state. After the last that does, only scored rows are run.
  virtual bool writes() const = 0;

  // Puts every row into its cache as a pending node. It may change the rows, for read().
  virtual void write(Batch&, Place, Rows in) const = 0;
  // Computes the outputs of the rows that are left in the batch.
  virtual void read(Batch&, Place, Rows in, Rows out) const = 0;

  // Both, which some mixers do with less waiting.
  virtual void write_and_read(Batch& batch, Place place, Rows in, Rows out) const {
    write(batch, place, in);
    read(batch, place, in, out);
  }
};

}  // namespace foretell
