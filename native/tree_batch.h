#pragma once

#include "engine.h"
#include "flexflow/batch_config.h"

namespace flexspec {

// Describes a pass to FlexFlow's tree attention. Throws if it would overrun a buffer there.
void fill_batch(FlexFlow::TreeVerifyBatchConfig& batch, std::vector<Segment> const& segments,
                std::vector<Move> const& moves);

}  // namespace flexspec
