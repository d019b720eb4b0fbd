// Where a shard's weights are, under the names that Python gives them.
#pragma once

#include <map>

#include "architecture.h"
#include "device.h"

namespace flexspec::tuned {

struct Norm {
  void const *weight, *bias;
};

struct Linear {
  void const *matrix, *bias;
  int outputs, inputs;
  bool is_on_host;
};

struct Layer {
  Norm attention_norm;
  Linear qkv, out;
  Norm feed_forward_norm;
  Linear up, down;  // a LLaMA's `up` is its gate, then its up projection
};

class Weights {
 public:
  explicit Weights(Architecture const& shape);

  void set(Device const& device, std::string const& name, void const* data, size_t bytes) const;

  void const *tokens = nullptr, *positions = nullptr;
  std::vector<Layer> layers;
  Norm final_norm{};
  Linear head{};
  size_t largest_on_host = 0;  // in bytes

 private:
  struct Place {
    uintptr_t address;
    size_t bytes;
  };

  void lay_out();
  void const* take(std::vector<std::string> const& names, size_t items_each, bool on_host = false);
  Norm norm(std::string const& name);
  Linear linear(std::string const& name, int outputs, int inputs, bool on_host);

  Architecture const& shape_;
  // One allocation each, because the driver rounds every large one up to 2 MiB.
  Memory on_device_ = device_memory(0), on_host_ = pinned_memory(0);
  uintptr_t next_on_device_ = 0, next_on_host_ = 0;
  std::map<std::string, Place> places_;
};

}  // namespace flexspec::tuned
