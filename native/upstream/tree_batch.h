#pragma once

#include "../passes.h"
#include "flexflow/batch_config.h"

namespace flexspec {

// A row of a tree is one bit of a mask word.
constexpr int kMostTreeRows = 64;

// Describes a pass to FlexFlow's tree attention, and returns the rows to score, in the pass's
// order.
std::vector<int32_t> fill_batch(FlexFlow::TreeVerifyBatchConfig& batch, Pass const& pass);

}  // namespace flexspec
