// The Python bindings. Whatever takes time or the processor's lock releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "checks.h"
#include "transformer.h"
#include "vocabulary.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foretell;

namespace {

template <class Item, size_t Dimensions>
using Array = nb::ndarray<const Item, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Released = nb::call_guard<nb::gil_scoped_release>;

void make_matrix(Matrix* self, Processor& processor, const std::vector<Array<uint8_t, 2>>& parts,
                 Format source, Format format) {
  size_t item = source == Format::f32 ? 4 : 2;
  std::vector<const uint8_t*> rows;
  for (const auto& part : parts) {
    require(part.is_valid() && part.shape(1) == parts[0].shape(1) && is_size(part.shape(0)) &&
                is_size(part.shape(1) / item) && part.shape(1) % item == 0,
            "a matrix's parts must have rows of one length");
    for (size_t row = 0; row < part.shape(0); ++row) rows.push_back(&part(row, 0));
  }
  require(!parts.empty(), "a matrix needs weights");
  nb::gil_scoped_release released;
  new (self) Matrix(processor, rows, int(parts[0].shape(1) / item), source, format);
}

auto forward(Transformer& model,
             const std::vector<std::tuple<std::shared_ptr<Cache>, std::vector<int>, int>>& batch,
             Array<float, 2> embeddings) {
  require(embeddings.shape(1) == size_t(model.hidden()), "the embeddings have the wrong width");
  std::vector<Step> steps;
  size_t scored = 0;
  for (const auto& [cache, parents, count] : batch) {
    steps.push_back({cache.get(), parents, count});
    scored += count;
  }
  float* logits;
  {
    nb::gil_scoped_release released;
    logits = model.forward(steps, embeddings.data(), embeddings.shape(0)).release();
  }
  nb::capsule owner(logits, [](void* data) noexcept { delete[] static_cast<float*>(data); });
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(logits, {scored, size_t(model.vocabulary())},
                                                    owner);
}

Logits logits_of(const Processor& processor, const Array<float, 1>& row) {
  require(is_size(row.size()), "the vocabulary's size is out of range");
  return {processor.kernels, row.data(), int(row.size())};
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a model that is alive at exit is no fault
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("compact", Format::compact);

  nb::class_<Filter>(module, "Filter")
      .def(nb::init<float, int, float, float>(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a);

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def_prop_ro("instruction_set", [](const Processor& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Processor& self) { return self.pool.size(); })
      .def("bandwidth", &Processor::bandwidth, "size"_a, "repeats"_a, Released())
      .def("log_sum_exp", [](const Processor& self,
                             Array<float, 1> row) { return logits_of(self, row).log_sum_exp(); })
      .def("cutoff", [](const Processor& self, Array<float, 1> row,
                        const Filter& filter) { return logits_of(self, row).cutoff(filter); })
      .def("rank",
           [](const Processor& self, Array<float, 1> row, const Filter& filter, uint64_t key,
              int most) { return logits_of(self, row).rank(filter, key, most); });

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "processor"_a, "parts"_a, "source"_a, "format"_a)
      .def_prop_ro("nbytes", &Matrix::bytes);

  nb::class_<LowRank>(module, "LowRank")
      .def(nb::init<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>, int>(), "down"_a, "up"_a,
           "offset"_a);

  nb::class_<Linear>(module, "Linear")
      .def(nb::init<std::shared_ptr<Matrix>, std::vector<float>, std::vector<LowRank>>(),
           "matrix"_a, "bias"_a, "adapters"_a);

  using Floats = std::vector<float>;
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<Floats, Linear, Floats, Floats, int, Linear, Floats, Linear, Linear>(),
           "attention_norm"_a, "qkv"_a, "query_norm"_a, "key_norm"_a, "window"_a, "output"_a,
           "mlp_norm"_a, "gate_up"_a, "down"_a);

  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, int, int, float, Floats, float, bool>(), "heads"_a, "kv_heads"_a,
           "head_dim"_a, "epsilon"_a, "frequencies"_a, "rotation_scale"_a, "wide_cache"_a);

  nb::class_<Cache>(module, "Cache")
      .def_prop_ro("length", &Cache::length)
      .def_prop_ro("pending", &Cache::pending)
      .def_prop_ro("nbytes", &Cache::bytes)
      .def("keep", &Cache::keep, "path"_a, Released())
      .def("truncate", &Cache::truncate, "length"_a, Released())
      .def("fork", &Cache::fork, "length"_a, Released());

  nb::class_<Transformer>(module, "Transformer")
      .def(nb::init<std::shared_ptr<Processor>, Shape, std::vector<Layer>, Floats, Linear>(),
           "processor"_a, "shape"_a, "layers"_a, "norm"_a, "head"_a)
      .def("new_cache", &Transformer::new_cache)
      .def("forward", forward, "steps"_a, "embeddings"_a);
}
