#include "weights.h"

#include <algorithm>
#include <stdexcept>

#include "numbers.h"

namespace flexspec::tuned {
namespace {

constexpr size_t kAlignment = 256;  // cuBLAS's fastest kernels want it

}  // namespace

Weights::Weights(Architecture const& shape) : shape_(shape) {
  lay_out();  // from address 0, to learn the sizes
  on_device_ = device_memory(next_on_device_);
  on_host_ = pinned_memory(next_on_host_);
  next_on_device_ = reinterpret_cast<uintptr_t>(on_device_.get());
  next_on_host_ = reinterpret_cast<uintptr_t>(on_host_.get());
  lay_out();
}

void Weights::set(Device const& device, std::string const& name, void const* data,
                  size_t bytes) const {
  auto const place = places_.find(name);
  if (place == places_.end()) throw std::invalid_argument("no weight is named " + name);
  if (place->second.bytes != bytes) throw std::invalid_argument(name + " has the wrong size");
  device.copy(reinterpret_cast<void*>(place->second.address), data, bytes, cudaMemcpyDefault);
  device.wait();
}

void Weights::lay_out() {
  bool const opt = shape_.is_opt;
  int const hidden = shape_.hidden, inner = shape_.intermediate;
  size_t const table = size_t(shape_.vocab) * hidden;
  if (shape_.is_first_stage) tokens = take({"embed_tokens.weight"}, table);
  if (shape_.is_first_stage && opt)
    positions = take({"embed_positions.weight"}, size_t(shape_.position_rows) * hidden);
  layers.resize(shape_.layers);
  for (int i = 0; i < shape_.layers; i++) {
    std::string const name = "layers." + std::to_string(i) + ".";
    bool const on_host = i >= shape_.layers - shape_.offloaded_layers;
    Layer& layer = layers[i];
    layer.attention_norm = norm(name + (opt ? "self_attn_layer_norm" : "input_layernorm"));
    layer.qkv = linear(name + "self_attn.qkv_proj", shape_.qkv_width(), hidden, on_host);
    layer.out = linear(name + (opt ? "self_attn.out_proj" : "self_attn.o_proj"), hidden,
                       shape_.attention_width(), on_host);
    layer.feed_forward_norm = norm(name + (opt ? "final_layer_norm" : "post_attention_layernorm"));
    if (opt) {
      layer.up = linear(name + "fc1", inner, hidden, on_host);
    } else {
      void const* const both = take({name + "mlp.gate_proj.weight", name + "mlp.up_proj.weight"},
                                    size_t(inner) * hidden, on_host);
      layer.up = {both, nullptr, 2 * inner, hidden, on_host};
    }
    layer.down = linear(name + (opt ? "fc2" : "mlp.down_proj"), hidden, inner, on_host);
  }
  if (!shape_.is_last_stage) return;
  final_norm = norm(opt ? "final_layer_norm" : "norm");
  head = {take({"lm_head.weight"}, table), nullptr, shape_.vocab, hidden, false};
}

// Room for arrays that follow each other without a gap.
void const* Weights::take(std::vector<std::string> const& names, size_t items_each, bool on_host) {
  uintptr_t& next = on_host ? next_on_host_ : next_on_device_;
  uintptr_t const start = next;
  size_t const bytes = items_each * shape_.item_bytes(), total = names.size() * bytes;
  for (size_t i = 0; i < names.size(); i++) places_[names[i]] = {start + i * bytes, bytes};
  next += round_up(total, kAlignment);
  if (on_host) largest_on_host = std::max(largest_on_host, total);
  return reinterpret_cast<void const*>(start);
}

Norm Weights::norm(std::string const& name) {
  return {take({name + ".weight"}, shape_.hidden),
          shape_.is_opt ? take({name + ".bias"}, shape_.hidden) : nullptr};
}

Linear Weights::linear(std::string const& name, int outputs, int inputs, bool on_host) {
  return {take({name + ".weight"}, size_t(outputs) * inputs, on_host),
          shape_.is_opt ? take({name + ".bias"}, outputs) : nullptr, outputs, inputs, on_host};
}

}  // namespace flexspec::tuned
