// Sums what the shards of a pipeline stage have computed, through NCCL.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace flexspec {

// Each `shards` cards in a row, from CUDA's index `first_gpu` on, form a stage. A second call
// connects only the stages that the first one failed to.
void connect_shards(int first_gpu, int shards, int stages, int patience);

// In place. Every card of the stage calls this, each from its own thread. `card` counts from 0.
void sum_over_shards(int card, void* values, size_t count, bool half, cudaStream_t stream);

}  // namespace flexspec
