#pragma once

#include "../engine.h"
#include "flexflow/model.h"

namespace flexspec {

// The graph of a decoder, up to its logits. FlexFlow needs a key and a value head for each query
// head, biases everywhere or nowhere, and the whole vocabulary on each of a stage's `shards` cards.
void build(FlexFlow::FFModel& model, ModelSpec const& spec, int shards);

}  // namespace flexspec
