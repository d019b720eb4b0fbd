// The launches of a pass. Untyped arrays are in the model's type, and all sums are in float32.
#pragma once

#include <cuda_runtime_api.h>

#include "architecture.h"
#include "batch.h"
#include "picks.h"

namespace flexspec::tuned {

struct Norm {
  void const *weight, *bias;
};

struct Linear {
  void const *matrix, *scales, *bias;  // only an FP8 matrix has scales, in float32
  int outputs, inputs;
  bool is_on_host;
};

struct Embedding {
  void const *tokens, *positions;  // the first stage's tables
  float const* frequencies;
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

// What a row's queries and keys go through, in this order. Each may be null.
struct Heads {
  void* qkv;
  void const *bias, *query_norm, *key_norm;
  float const* rotations;
};

struct Kernels {
  Architecture const& shape;
  cudaStream_t stream;

  // A token of another shard gets zeros, so that the shards' rows add up to the embedding.
  void embed(Section<Row> rows, Embedding const& arrays) const;
  void add_and_norm(int rows, AddAndNorm const& arrays) const;
  // Leaves the queries in `qkv`, and writes keys and values to the cache.
  void fill_cache(Section<Row> rows, int layer, Heads const& arrays) const;
  void attend(Batch const& batch, int layer, void const* qkv, float* parts, void* out) const;
  // The result replaces the first `intermediate` items of each row.
  void activate(int rows, void* up, void const* bias) const;
  void move_cells(Batch const& batch) const;
  // y[rows][outputs], without the bias. It reads the matrix once for each 64 rows.
  void multiply_fp8(Linear const& linear, void const* x, int x_stride, int rows, float* parts,
                    void* y) const;
  // Some rows of an FP8 matrix, from a multiple of kScaleBlock on, in the model's type.
  void dequantize(Linear const& linear, int first_output, int outputs, void* wide) const;
  // A row with a NaN or an infinite best logit gets NaN log-probabilities.
  void pick(int rows, void const* logits, Picks picks) const;
};

}  // namespace flexspec::tuned
