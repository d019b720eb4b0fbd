// The Legion tasks of a forward pass: upstream's that we use, and two of our own.
#pragma once

#include "engine.h"
#include "flexflow/model.h"

namespace flexspec {

void register_tasks();

// Copies a weight straight to where it stays. Upstream's route would pin a second copy for good.
void write_weight(FlexFlow::ParallelTensor weight, void const* data, bool on_host);

// `request` is a future that holds a `Readback const*`, so that the launch can be traced.
Legion::FutureMap read_scores(FlexFlow::ParallelTensor logits, Legion::Future const& request);

}  // namespace flexspec
