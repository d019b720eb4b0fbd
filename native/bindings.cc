// The only file that knows Python. It converts, and releases the GIL while the engine works.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "engine.h"

namespace py = pybind11;
using namespace py::literals;
using namespace flexspec;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Integers = Array<int32_t>;

std::vector<int32_t> to_vector(Integers const& array) {
  return {array.data(), array.data() + array.size()};
}

void require_contiguous(py::array const& array) {
  if (!(array.flags() & py::array::c_style)) throw py::value_error("the array must be contiguous");
}

}  // namespace

PYBIND11_MODULE(_engine, module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Segment>(module, "Segment")
      .def(py::init([](int slot, int committed, Integers parents, int resident, Integers tokens,
                       Integers positions) {
             return Segment{slot,     committed,         to_vector(parents),
                            resident, to_vector(tokens), to_vector(positions)};
           }),
           "slot"_a, "committed"_a, "parents"_a, "resident"_a, "tokens"_a, "positions"_a);

  py::class_<Move>(module, "Move").def(py::init<int, int, int>(), "slot"_a, "source"_a, "to"_a);

  py::class_<LlamaShape>(module, "LlamaShape")
      .def(py::init([](int vocab, int hidden, int intermediate, int layers, int heads,
                       int head_size, bool half, int offloaded_layers, float epsilon, float theta,
                       float factor, float low, float high, int context) {
             Shape const shape{vocab, hidden,    intermediate, layers,
                               heads, head_size, half,         offloaded_layers};
             return LlamaShape{shape, epsilon, theta, factor, low, high, context};
           }),
           "vocab"_a, "hidden"_a, "intermediate"_a, "layers"_a, "heads"_a, "head_size"_a, "half"_a,
           "offloaded_layers"_a, "norm_epsilon"_a, "rope_theta"_a, "rope_factor"_a,
           "rope_low_frequency"_a, "rope_high_frequency"_a, "rope_original_context"_a);

  py::class_<OptShape>(module, "OptShape")
      .def(py::init([](int vocab, int hidden, int intermediate, int layers, int heads,
                       int head_size, bool half, int offloaded_layers, int positions, int offset) {
             Shape const shape{vocab, hidden,    intermediate, layers,
                               heads, head_size, half,         offloaded_layers};
             return OptShape{shape, positions, offset};
           }),
           "vocab"_a, "hidden"_a, "intermediate"_a, "layers"_a, "heads"_a, "head_size"_a, "half"_a,
           "offloaded_layers"_a, "positions"_a, "position_offset"_a);

  module.def(
      "start",
      [](int gpu, int slots, int cells, int rows, int pool_mib, int offloaded_mib,
         int staging_mib) {
        start({gpu, slots, cells, rows, pool_mib, offloaded_mib, staging_mib});
      },
      "gpu"_a, "slots"_a, "cells"_a, "rows"_a, "pool_mib"_a, "offloaded_mib"_a, "staging_mib"_a,
      WithoutGil());
  module.def("stop", &stop, WithoutGil());
  module.def("add_llama", &add_llama, WithoutGil());
  module.def("add_opt", &add_opt, WithoutGil());
  module.def("prepare", &prepare, WithoutGil());

  module.def(
      "set_weight",
      [](int model, std::string const& layer, py::array const& weight, bool is_bias) {
        require_contiguous(weight);
        void const* const data = weight.data();
        size_t const bytes = weight.nbytes();
        py::gil_scoped_release unlocked;
        set_weight(model, layer, is_bias, data, bytes);
      },
      "model"_a, "layer"_a, "weight"_a, "is_bias"_a);

  module.def(
      "forward", [](int model, std::vector<Segment> const& segments, std::vector<Move> const& moves,
                    Integers const& rows, int top_k, std::optional<py::array> logits) {
        if (logits) require_contiguous(*logits);
        Integers ids({rows.size(), py::ssize_t(top_k)});
        Array<float> logprobs({rows.size(), py::ssize_t(top_k)});
        Readback const readback{to_vector(rows), top_k, ids.mutable_data(), logprobs.mutable_data(),
                                logits ? logits->mutable_data() : nullptr};
        {
          py::gil_scoped_release unlocked;
          forward(model, segments, moves, readback);
        }
        return py::make_tuple(ids, logprobs);
      });
}
