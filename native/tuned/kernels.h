// The launches of a pass. Untyped arrays are in the model's type, and all sums are in float32.
#pragma once

#include <cuda_runtime_api.h>

#include "architecture.h"
#include "batch.h"
#include "picks.h"

namespace flexspec::tuned {

// One layer's keys and values, each [slot][key head][cell][head size].
struct LayerCache {
  void *keys, *values;
  int cells;
};

struct Embedding {
  void const *tokens, *positions;  // the first stage's tables; a LLaMA has no second
  float const* frequencies;        // and an OPT none of these
  void* residual;
  float* rotations;  // [row][cosines, then sines]
};

struct AddAndNorm {
  void* residual;
  void const *update, *update_bias;  // what to add to it first, if anything
  void const *weight, *bias;         // with a bias it is a layer norm, and else an RMS norm
  int32_t const* chosen;             // the row that each output comes from, or null for its own
  void* normed;
};

struct Kernels {
  Architecture const& shape;
  cudaStream_t stream;

  // A token of another shard gets zeros, so that the shards' rows add up to the embedding.
  void embed(Section<Row> rows, Embedding const& arrays) const;
  void add_and_norm(int rows, AddAndNorm const& arrays) const;
  // Adds the bias or rotates, leaves the queries in `qkv`, and writes keys and values to the cache.
  void fill_cache(Section<Row> rows, void* qkv, void const* bias, float const* rotations,
                  LayerCache cache) const;
  void attend(Batch const& batch, void const* qkv, LayerCache cache, float* parts, void* out) const;
  // The result replaces the first `intermediate` items of each row.
  void activate(int rows, void* up, void const* bias) const;
  // `cache` is that of the first layer. The other layers' follow it.
  void move_cells(Batch const& batch, LayerCache cache, int slots) const;
  // A row with a NaN or an infinite best logit gets NaN log-probabilities.
  void pick(int rows, void const* logits, Picks picks) const;
};

}  // namespace flexspec::tuned
