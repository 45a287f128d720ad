// The Python bindings. Whatever takes time or the processor's lock releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "decoder.h"
#include "delta_net.h"
#include "mamba.h"
#include "short_conv.h"
#include "vocabulary.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foretell;

namespace {

template <class Item, size_t Dimensions>
using Array = nb::ndarray<const Item, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Released = nb::call_guard<nb::gil_scoped_release>;

using Floats = std::vector<float>;
using Numpy = nb::ndarray<nb::numpy, float>;

Numpy as_numpy(std::unique_ptr<float[]> values, std::initializer_list<size_t> shape) {
  nb::capsule owner(values.get(), [](void* data) noexcept { delete[] static_cast<float*>(data); });
  return Numpy(values.release(), shape, owner);
}

void make_matrix(Matrix* self, Processor& processor, Array<uint8_t, 2> bytes, Format source,
                 Format format) {
  size_t item = source == Format::f32 ? 4 : 2;
  require(is_size(bytes.shape(0)) && is_size(bytes.shape(1) / item) && bytes.shape(1) % item == 0,
          "a matrix's size is out of range");
  nb::gil_scoped_release released;
  new (self) Matrix(processor, bytes.data(), int(bytes.shape(0)), int(bytes.shape(1) / item),
                    source, format);
}

void make_codebook(Codebook* self, const std::vector<int8_t>& levels,
                   const std::vector<uint32_t>& entries) {
  Codebook& book = *new (self) Codebook{};
  require(levels.size() <= std::size(book.levels) && entries.size() <= std::size(book.entries),
          "a codebook is too large");
  std::transform(levels.begin(), levels.end(), book.levels, [](int level) {
    require(std::abs(level) <= Codebook::kMiddle, "a codebook's level is too large");
    return int8_t(level + Codebook::kMiddle);
  });
  std::copy(entries.begin(), entries.end(), book.entries);
  book.fold();
}

void make_from_blocks(Matrix* self, Processor& processor, Array<uint8_t, 2> bytes,
                      const GgmlType& type, float scale, std::shared_ptr<Codebook> codebook) {
  size_t inputs = bytes.shape(1) / type.bytes * type.inputs;
  require(is_size(bytes.shape(0)) && is_size(inputs) && bytes.shape(1) % type.bytes == 0,
          "a matrix's size is out of range");
  nb::gil_scoped_release released;
  new (self)
      Matrix(processor, bytes.data(), int(bytes.shape(0)), int(inputs), type, scale, codebook);
}

Numpy unpack(const Matrix& matrix, const Processor& processor, const std::vector<int>& rows) {
  size_t width = matrix.inputs;
  std::unique_ptr<float[]> values(new float[rows.size() * width]);
  for (size_t i = 0; i < rows.size(); ++i) {
    matrix.unpack(processor.kernels, rows[i], &values[i * width]);
  }
  return as_numpy(std::move(values), {rows.size(), width});
}

void make_attention(Attention* self, int heads, int kv_heads, int head_dim, float scale, float cap,
                    int window, std::shared_ptr<Rope> rope, std::optional<Norm> query_norm,
                    std::optional<Norm> key_norm, std::optional<Norm> value_norm, float growth,
                    int growth_period, std::optional<int> shared_layer, Format cache_format,
                    Gate gate, Floats sinks, bool causal) {
  new (self) Attention({heads,
                        kv_heads,
                        head_dim,
                        {scale, cap, window},
                        rope,
                        query_norm,
                        key_norm,
                        value_norm,
                        growth,
                        growth_period,
                        shared_layer,
                        cache_format,
                        gate,
                        sinks,
                        causal});
}

std::pair<Numpy, Numpy> forward(
    Decoder& model,
    const std::vector<std::tuple<std::shared_ptr<Cache>, std::vector<int>, int>>& batch,
    Array<float, 2> hidden, std::optional<Array<float, 2>> side, std::vector<int> taps,
    std::optional<Array<float, 2>> direct, std::optional<Array<bool, 1>> shortlist) {
  size_t rows = hidden.shape(0), width = model.hidden(), scored = 0;
  require(hidden.shape(1) == width, "the hidden states have the wrong width");
  auto fits = [&](const std::optional<Array<float, 2>>& input, size_t wanted) {
    return input ? input->shape(0) == rows && input->shape(1) == wanted : wanted == 0;
  };
  require(fits(side, model.side_width()), "the side input has the wrong shape");
  require(fits(direct, model.direct_width()), "the direct input has the wrong shape");
  require(!shortlist || shortlist->size() == size_t(model.vocabulary()),
          "a shortlist must be as long as the vocabulary");
  std::vector<Step> steps;
  for (const auto& [cache, parents, count] : batch) {
    steps.push_back({cache.get(), parents, count});
    scored += count;
  }
  Outputs outputs;
  {
    nb::gil_scoped_release released;
    outputs = model.forward(
        steps, {hidden.data(), side ? side->data() : nullptr, rows, taps,
                direct ? direct->data() : nullptr, shortlist ? shortlist->data() : nullptr});
  }
  return {as_numpy(std::move(outputs.logits), {scored, size_t(model.vocabulary())}),
          as_numpy(std::move(outputs.hidden), {taps.size(), rows, width})};
}

void write_rows(Decoder& model, Cache& cache,
                nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> inputs) {
  require(is_size(inputs.shape(0)), "the number of nodes is out of range");
  nb::gil_scoped_release released;
  model.write(cache, int(inputs.shape(0)), {inputs.data(), inputs.shape(1)});
}

Numpy project(const Projection& projection, Processor& processor, Array<float, 2> rows) {
  size_t count = rows.shape(0), inputs = projection.inputs(), outputs = projection.outputs();
  require(is_size(count) && rows.shape(1) == inputs, "the rows do not fit the projection");
  std::unique_ptr<float[]> values(new float[count * outputs]);
  {
    nb::gil_scoped_release released;
    std::lock_guard lock(processor.mutex);
    Rows in{const_cast<float*>(rows.data()), inputs};  // nothing fills them, so they are only read
    Multiplier(processor).apply(projection, int(count), in, {values.get(), outputs}, false,
                                [](int) {});
  }
  return as_numpy(std::move(values), {count, outputs});
}

Logits logits_of(const Processor& processor, const Array<float, 1>& row) {
  require(is_size(row.size()), "the vocabulary's size is out of range");
  return {processor.kernels, row.data(), int(row.size())};
}

// The rows are shared among the threads.
auto rank(Processor& processor, const std::vector<Array<float, 1>>& rows,
          const std::vector<Filter>& filters, const std::vector<uint64_t>& keys, int most) {
  require(filters.size() == rows.size() && keys.size() == rows.size(),
          "each row needs a filter and a key");
  require(most > 0, "at least one token must be asked for");
  std::vector<Logits> logits;
  for (const auto& row : rows) logits.push_back(logits_of(processor, row));
  std::vector<std::pair<std::vector<int>, Floats>> ranked(rows.size());
  std::atomic<bool> starved{false};
  nb::gil_scoped_release released;
  std::lock_guard lock(processor.mutex);
  processor.pool.run_rows(int(rows.size()), rows.empty() ? 0 : logits[0].count, [&](int row) {
    try {
      ranked[row] = logits[row].rank(filters[row], keys[row], most);
    } catch (const std::bad_alloc&) {
      starved = true;
    }
  });
  if (starved) throw std::bad_alloc();
  return ranked;
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a model that is alive at exit is no fault
  module.attr("LONGEST_SEQUENCE") = kLargestSize;
  module.attr("BEFORE_NORM") = kBeforeNorm;
  module.attr("SCORED_OUTPUT") = kScoredOutput;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("q4k", Format::q4k)
      .value("q5k", Format::q5k)
      .value("q6k", Format::q6k)
      .value("compact", Format::compact);

  nb::class_<GgmlType>(module, "GgmlType")
      .def_ro("name", &GgmlType::name)
      .def_ro("bits", &GgmlType::bits);
  module.def("ggml_types", ggml_types);

  nb::class_<Codebook>(module, "Codebook").def("__init__", make_codebook, "levels"_a, "entries"_a);

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("clamped_swiglu", Activation::clamped_swiglu);

  nb::enum_<Gate>(module, "Gate")
      .value("none", Gate::none)
      .value("each_value", Gate::each_value)
      .value("each_head", Gate::each_head);

  nb::class_<Filter>(module, "Filter")
      .def(nb::init<float, int, float, float>(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a);

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def_prop_ro("instruction_set", [](const Processor& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Processor& self) { return self.pool.size(); })
      .def("bandwidth", &Processor::bandwidth, "size"_a, "repeats"_a, Released())
      .def(
          "set_prefetch",
          [](Processor& self, int distance, int streams, bool into_l1) {
            require(streams == 1 || streams == 2 || streams == 4, "there are 1, 2 or 4 streams");
            std::lock_guard lock(self.mutex);
            self.prefetch = {distance, streams, into_l1};
          },
          "distance"_a, "streams"_a, "into_l1"_a, Released())
      .def_prop_ro("is_tunable", [](const Processor& self) { return self.kernels.tunable; })
      .def("peak", &Processor::peak, Released())
      .def_prop_ro("compacts", [](const Processor& self) { return bool(self.kernels.compact); })
      .def("log_sum_exp", [](const Processor& self,
                             Array<float, 1> row) { return logits_of(self, row).log_sum_exp(); })
      .def("cutoff", [](const Processor& self, Array<float, 1> row,
                        const Filter& filter) { return logits_of(self, row).cutoff(filter); })
      .def("rank", rank, "rows"_a, "filters"_a, "keys"_a, "most"_a);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "processor"_a, "weights"_a, "source"_a, "format"_a)
      .def("__init__", make_from_blocks, "processor"_a, "blocks"_a, "type"_a, "scale"_a,
           "codebook"_a.none())
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def_prop_ro("unpacks", &Matrix::unpacks)
      .def("unpack", unpack, "processor"_a, "rows"_a);

  nb::class_<LowRank>(module, "LowRank")
      .def(nb::init<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>(), "down"_a, "up"_a);

  nb::class_<Linear>(module, "Linear")
      .def(nb::init<std::shared_ptr<Matrix>, Floats, std::optional<LowRank>>(), "matrix"_a,
           "bias"_a, "adapter"_a.none());

  nb::class_<Projection>(module, "Projection")
      .def(nb::init<std::vector<Linear>>(), "parts"_a)
      .def("apply", project, "processor"_a, "rows"_a);

  nb::class_<Norm>(module, "Norm")
      .def(nb::init<Floats, Floats, float>(), "weights"_a, "bias"_a, "epsilon"_a);

  nb::class_<Rope>(module, "Rope").def(nb::init<Floats, float>(), "frequencies"_a, "scale"_a);

  nb::class_<Mixer>(module, "Mixer");

  nb::class_<Attention, Mixer>(module, "Attention")
      .def("__init__", make_attention, "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "cap"_a,
           "window"_a, "rope"_a.none(), "query_norm"_a.none(), "key_norm"_a.none(),
           "value_norm"_a.none(), "growth"_a, "growth_period"_a, "shared_layer"_a.none(),
           "cache_format"_a, "gate"_a = Gate::none, "sinks"_a = Floats(), "causal"_a = true);

  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<Floats, Floats, int>(), "weights"_a, "bias"_a, "taps"_a);

  nb::class_<DeltaSettings>(module, "DeltaSettings")
      .def(nb::init<int, int, int, Floats, Floats, Norm, bool, std::vector<int>>(), "key_heads"_a,
           "key_dim"_a, "value_heads"_a, "decay_rates"_a, "decay_biases"_a, "norm"_a, "tiled"_a,
           "order"_a);

  nb::class_<MambaSettings>(module, "MambaSettings")
      .def(nb::init<int, int, Floats, Floats, Floats, std::vector<Norm>>(), "head_dim"_a,
           "key_dim"_a, "decay_rates"_a, "time_biases"_a, "skips"_a, "norms"_a);

  // A cache shares in owning these, so they are made with a C++ owner.
  module.def("short_conv", [](Convolution convolution) -> std::shared_ptr<Mixer> {
    return std::make_shared<ShortConv>(std::move(convolution));
  });
  module.def("delta_net",
             [](Convolution convolution, DeltaSettings settings) -> std::shared_ptr<Mixer> {
               return std::make_shared<DeltaNet>(std::move(convolution), std::move(settings));
             });
  module.def("mamba",
             [](Convolution convolution, MambaSettings settings) -> std::shared_ptr<Mixer> {
               return std::make_shared<Mamba>(std::move(convolution), std::move(settings));
             });

  nb::class_<Expert>(module, "Expert")
      .def(nb::init<Projection, Projection>(), "inputs"_a, "output"_a);

  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, bool, Floats, Floats, float>(), "active"_a, "sigmoid"_a,
           "normalize"_a, "biases"_a, "scales"_a, "epsilon"_a);

  nb::class_<Experts>(module, "Experts")
      .def(nb::init<std::vector<Expert>, Activation, Routing>(), "experts"_a, "activation"_a,
           "routing"_a);

  nb::class_<DynamicConv>(module, "DynamicConv")
      .def(nb::init<Projection, Floats, int>(), "terms"_a, "base"_a, "taps"_a);

  nb::class_<Block>(module, "Block")
      .def(nb::init<std::optional<Norm>, Projection, Projection, std::optional<Norm>, float,
                    std::optional<DynamicConv>>(),
           "before"_a.none(), "inputs"_a, "output"_a, "after"_a.none(), "scale"_a,
           "convolution"_a = nb::none());

  nb::class_<FeedForward>(module, "FeedForward")
      .def(nb::init<Block, Activation, std::optional<int>>(), "block"_a, "activation"_a,
           "side_offset"_a.none());

  using MaybeNorm = std::optional<Norm>;
  nb::class_<Mixture>(module, "Mixture")
      .def(nb::init<Norm, MaybeNorm, Projection, std::shared_ptr<Experts>, MaybeNorm,
                    std::optional<FeedForward>, MaybeNorm, float, std::optional<Expert>>(),
           "before"_a, "router_norm"_a.none(), "router"_a, "experts"_a, "routed_after"_a.none(),
           "shared"_a.none(), "after"_a.none(), "scale"_a, "latent"_a.none());

  nb::class_<Layer>(module, "Layer")
      .def(nb::init<std::optional<Block>, std::shared_ptr<Mixer>, decltype(Layer::feed_forwards),
                    float>(),
           "block"_a.none(), "mixer"_a.none(), "feed_forwards"_a, "scale"_a);

  nb::class_<SideInput>(module, "SideInput")
      .def(nb::init<Projection, Norm>(), "projection"_a, "norm"_a);

  nb::class_<Output>(module, "Output")
      .def(nb::init<Norm, Projection, float, float>(), "norm"_a, "projection"_a, "scale"_a,
           "cap"_a);

  nb::class_<CacheBlock>(module, "CacheBlock").def_prop_ro("bytes", [](const CacheBlock& self) {
    return nb::ndarray<nb::numpy, uint8_t>(self.memory->data(), {self.memory->size()});
  });

  nb::class_<Cache>(module, "Cache")
      .def_ro_static("PAGE", &kPage)
      .def_prop_ro("block_bytes", &Cache::block_bytes)
      .def("pin", &Cache::pin, "lengths"_a, Released())
      .def("blocks", &Cache::blocks, "length"_a, "held"_a)
      .def("block", &Cache::block, "state"_a, "begin"_a, Released())
      .def("restore", &Cache::restore, "length"_a, "blocks"_a, Released())
      .def_prop_ro("length", &Cache::length)
      .def_prop_ro("pending", &Cache::pending)
      .def_prop_ro("nbytes", &Cache::bytes)
      .def("growth", &Cache::growth, "length"_a, Released())
      .def("keep", &Cache::keep, "path"_a, Released())
      .def("reusable", &Cache::reusable, "length"_a, Released())
      .def("checkpoint", &Cache::checkpoint, Released())
      .def("truncate", &Cache::truncate, "length"_a, Released())
      .def("fork", &Cache::fork, "length"_a, Released())
      .def("positions", &Cache::positions, "parents"_a, Released());

  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<std::shared_ptr<Processor>, std::optional<SideInput>, std::vector<Layer>,
                    Output, const Decoder*>(),
           "processor"_a, "side"_a.none(), "layers"_a, "output"_a, "lender"_a = nb::none())
      .def("new_cache", &Decoder::new_cache)
      .def_prop_ro("cache_bytes", &Decoder::cache_bytes)
      .def("write", write_rows, "cache"_a, "inputs"_a)
      .def("forward", forward, "steps"_a, "hidden"_a, "side"_a = nb::none(),
           "taps"_a = std::vector<int>(), "direct"_a = nb::none(), "shortlist"_a = nb::none());
}
