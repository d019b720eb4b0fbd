// The Legion tasks of a forward pass: upstream's that we use, and our own.
#pragma once

#include "../engine.h"
#include "flexflow/model.h"

namespace flexspec {

// What to bring back from a pass.
struct Readback : Scores {
  std::vector<int32_t> rows;
};

void register_tasks();

// Copies a weight straight to where it stays. Upstream's route would pin a second copy for good.
void write_weight(FlexFlow::ParallelTensor weight, char const* const* parts, bool on_host);

// Describes a pass to the cards of a later stage; the first stage gets that with its tokens. The
// task claims `first_output`, so that Legion makes the stage's layers wait for it.
void upload_batch(FlexFlow::FFModel const& model, FlexFlow::ParallelTensor first_output,
                  Legion::Future const& batch);

// `request` is a future that holds a `Readback const*`, so that the launch can be traced.
Legion::FutureMap read_scores(FlexFlow::ParallelTensor logits, Legion::Future const& request);

}  // namespace flexspec
