// The only file that knows Python. It converts, and releases the GIL while the engine works.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <mutex>
#include <optional>

#include "engine.h"
#include "tuned/tuned.h"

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

// Of an array, or more slowly of any sequence.
std::vector<int32_t> integers(py::handle values) {
  if (Integers::check_(values)) return to_vector(py::reinterpret_borrow<Integers>(values));
  return values.cast<std::vector<int32_t>>();
}

// One thread at a time is in the tuned path, and stays in it until it has the GIL again. So once
// `stop` has taken the turn for good, no daemon thread can return into a Python that is ending.
std::recursive_mutex turn;

class InTurn {
 public:
  InTurn() { lock_.lock(); }

 private:
  std::unique_lock<std::recursive_mutex> lock_{turn, std::defer_lock};
  py::gil_scoped_release unlocked_;
};

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// `Where` is the model's number, and on the tuned path also the card's.
template <class Guard, auto set, class... Where>
void set_weight_from(Where... where, std::string const& layer, py::array const& weight,
                     bool is_bias) {
  require_contiguous(weight);
  void const* const data = weight.data();
  size_t const bytes = weight.nbytes();
  Guard const guard;
  set(where..., layer, is_bias, data, bytes);
}

// Each of `works` is a tuple of an Extension's fields, which costs Python less than an object.
py::tuple forward_tuned(int model, py::list const& works, int top_k,
                        std::optional<py::array> logits) {
  std::vector<tuned::Extension> extensions;
  py::ssize_t rows = 0;
  for (py::handle each : works) {
    auto const work = each.cast<py::tuple>();
    extensions.push_back({work[0].cast<int>(), work[1].cast<int>(), integers(work[2]),
                          integers(work[3]), integers(work[4]),
                          work[5].cast<decltype(tuned::Extension::moves)>()});
    rows += extensions.back().asked.size();
  }
  if (logits) require_contiguous(*logits);
  Integers ids({rows, py::ssize_t(top_k)});
  Array<float> logprobs({rows, py::ssize_t(top_k)});
  tuned::Scores const scores{top_k, ids.mutable_data(), logprobs.mutable_data(),
                             logits ? logits->mutable_data() : nullptr};
  std::string capture_failure;
  {
    InTurn const guard;
    capture_failure = tuned::forward(model, extensions, scores);
  }
  return py::make_tuple(ids, logprobs, capture_failure);
}

void bind_tuned(py::module_ module) {
  module.def(
      "start",
      [](int gpu, int tensor, int pipeline, int patience, int slots, int cells, int tree_nodes,
         int rows, bool graphs, bool graph_upload) {
        tuned::start({gpu, tensor, pipeline, patience, slots, cells, tree_nodes, rows, graphs,
                      graph_upload});
      },
      "gpu"_a, "tensor"_a, "pipeline"_a, "patience"_a, "slots"_a, "cells"_a, "tree_nodes"_a,
      "rows"_a, "graphs"_a, "graph_upload"_a, py::call_guard<InTurn>());
  module.def("stop", [] { turn.lock(); }, WithoutGil());
  module.def("add_llama", &tuned::add_llama, py::call_guard<InTurn>());
  module.def("add_opt", &tuned::add_opt, py::call_guard<InTurn>());
  module.def("prepare", &tuned::prepare, py::call_guard<InTurn>());
  module.def("set_weight", &set_weight_from<InTurn, tuned::set_weight, int, int>);
  module.def("forward", &forward_tuned);
}

void bind_upstream(py::module_ module) {
  py::class_<Segment>(module, "Segment")
      .def(py::init([](int slot, int committed, Integers parents, int resident, Integers tokens,
                       Integers positions) {
             return Segment{slot,     committed,         to_vector(parents),
                            resident, to_vector(tokens), to_vector(positions)};
           }),
           "slot"_a, "committed"_a, "parents"_a, "resident"_a, "tokens"_a, "positions"_a);

  py::class_<Move>(module, "Move").def(py::init<int, int, int>(), "slot"_a, "source"_a, "to"_a);
  py::class_<Spread>(module, "Spread")
      .def(py::init<int, std::vector<int>>(), "shards"_a, "later_stages"_a);

  module.def(
      "start",
      [](int gpu, int cards, int slots, int cells, int rows, int pool_mib, int offloaded_mib,
         int staging_mib, int patience) {
        start({gpu, cards, slots, cells, rows, pool_mib, offloaded_mib, staging_mib, patience});
      },
      "gpu"_a, "cards"_a, "slots"_a, "cells"_a, "rows"_a, "pool_mib"_a, "offloaded_mib"_a,
      "staging_mib"_a, "patience"_a, WithoutGil());
  module.def("stop", &stop, WithoutGil());
  module.def("add_llama", &add_llama, WithoutGil());
  module.def("add_opt", &add_opt, WithoutGil());
  module.def("prepare", &prepare, WithoutGil());
  module.def("set_weight", &set_weight_from<py::gil_scoped_release, set_weight, int>);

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

}  // namespace

PYBIND11_MODULE(_engine, module) {
  py::class_<LlamaShape>(module, "LlamaShape")
      .def(py::init([](int vocab, int hidden, int intermediate, int layers, int heads,
                       int head_size, bool half, int offloaded_layers, int kv_heads, float epsilon,
                       float theta, float factor, float low, float high, int context) {
             Shape const shape{vocab, hidden,    intermediate, layers,
                               heads, head_size, half,         offloaded_layers};
             return LlamaShape{shape, kv_heads, epsilon, theta, factor, low, high, context};
           }),
           "vocab"_a, "hidden"_a, "intermediate"_a, "layers"_a, "heads"_a, "head_size"_a, "half"_a,
           "offloaded_layers"_a, "kv_heads"_a, "norm_epsilon"_a, "rope_theta"_a, "rope_factor"_a,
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

  auto const path = [&](char const* name) {
    py::module_ submodule = module.def_submodule(name);
    for (char const* shape : {"LlamaShape", "OptShape"}) submodule.attr(shape) = module.attr(shape);
    return submodule;
  };
  bind_tuned(path("tuned"));
  bind_upstream(path("upstream"));
}
