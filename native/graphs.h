// The graph of each family. It ends at the logits, and its layers carry Hugging Face's names, less
// their prefix. "qkv_proj" stacks q, k and v, with each key and value head repeated for its group.
#pragma once

#include "engine.h"
#include "flexflow/model.h"

namespace flexspec {

void build(FlexFlow::FFModel& model, LlamaShape const& shape, Spread const& spread);
void build(FlexFlow::FFModel& model, OptShape const& shape, Spread const& spread);

}  // namespace flexspec
