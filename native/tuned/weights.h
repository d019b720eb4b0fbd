// Where a shard's weights are, under the names that Python gives them.
#pragma once

#include <map>

#include "architecture.h"
#include "device.h"
#include "kernels.h"

namespace flexspec::tuned {

struct Layer {
  Norm attention_norm;
  Linear qkv;
  void const *query_norm, *key_norm;
  Linear out;
  Norm feed_forward_norm;
  Linear up, down;  // a gated `up` is the gate, then the up projection
};

class Weights {
 public:
  // `gpu` is as for an Allocator.
  Weights(Architecture const& shape, int gpu);

  // Returns false if another stage has that weight.
  bool set(Device const& device, std::string const& name, std::string_view data) const;

  Allocator memory;
  void const *tokens = nullptr, *positions = nullptr, *head = nullptr;
  std::vector<Layer> layers;
  Norm final_norm{};
  size_t largest_on_host = 0;  // in bytes

 private:
  struct Place {
    uintptr_t address;
    size_t bytes;
  };

  void lay_out();
  void const* take(std::string const& name, size_t bytes, bool on_host = false);
  void const* array(std::string const& name, size_t items, bool exists = true);
  Norm norm(std::string const& name);
  Linear linear(std::string const& name, int outputs, int inputs, bool has_bias, bool on_host);

  Architecture const shape_;
  uintptr_t next_on_card_ = 0, next_on_host_ = 0;
  std::map<std::string, Place> places_;
};

}  // namespace flexspec::tuned
