#pragma once

#include "engine.h"
#include "flexflow/model.h"

namespace flexspec {

// Adds a LLaMA that ends at its logits. Layers carry Hugging Face's names, less "model.";
// "qkv_proj" stacks q, k and v, with each key and value head repeated for its group.
void build_llama(FlexFlow::FFModel& model, LlamaShape const& shape);

}  // namespace flexspec
