// FlexFlow's forward pass over token trees. Legion starts once per process and aborts on what it
// dislikes, so callers check ids, lengths and memory first. Calls may come from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace flexspec {

// Shared by every model in the process.
struct Limits {
  int gpu;       // CUDA's index of the first card
  int cards;     // with consecutive indices
  int slots;     // requests with a KV cache
  int cells;     // KV entries per slot
  int rows;      // tokens per pass
  int pool_mib;  // on each card
  // Pinned host memory for offloaded matrices, and the part of the pool that each visits in turn.
  int offloaded_mib, staging_mib;
  int patience;  // seconds after which a pass that is stuck ends the process, or 0 for never
};

struct Shape {
  int vocab, hidden, intermediate, layers, heads, head_size;
  bool half;
  int offloaded_layers;  // the matrices of a stage's last ones stay in host memory
};

struct OptShape : Shape {
  int positions;
  int position_offset;  // unused rows at the start of the position table
};

struct LlamaShape : Shape {
  int kv_heads;  // upstream's kernels want them repeated to the number of heads
  float norm_epsilon;
  float rope_theta;
  // Llama 3's frequency scaling; a factor of 1 turns it off.
  float rope_factor, rope_low_frequency, rope_high_frequency;
  int rope_original_context;
};

// How a model lies on the cards, from the first one on. A stage takes `shards` of them, and each of
// those has a part of every matrix in the stage's layers. Embeddings and the head stay whole.
struct Spread {
  int shards = 1;
  std::vector<int> later_stages;  // the first layer of each

  int stages() const { return 1 + later_stages.size(); }
};

// One slot's share of a pass. Its cache holds `committed` cells, then the nodes of a tree.
struct Segment {
  int slot;
  int committed;
  // Of every node, old and new; -1 is the committed text. Empty if the nodes form a chain.
  std::vector<int32_t> parents;
  int resident;  // nodes that earlier passes left in the cache
  std::vector<int32_t> tokens, positions;
};

// Copies a cell within a slot. Moves apply in order, before the pass writes anything.
struct Move {
  int slot, from, to;
};

// What to bring back from a pass, into the caller's memory.
struct Readback {
  std::vector<int32_t> rows;
  int top_k;
  int32_t* ids;     // [rows][top_k], best first; a tie goes to the lower id
  float* logprobs;  // [rows][top_k]
  void* logits;     // [rows][vocab] in the model's type, or null
};

void start(Limits const& limits);
// For the end of the process: calls from other threads never return after it.
void stop();

// A model is added, given each weight once, prepared, and then run. It cannot be unloaded.
int add_llama(LlamaShape const& shape, Spread const& spread);
int add_opt(OptShape const& shape, Spread const& spread);
// `data` holds each shard's part in turn, or else one part, which all of them get.
void set_weight(int model, std::string const& layer, bool is_bias, void const* data, size_t bytes);
void prepare(int model);

// Segments come in ascending slot order.
void forward(int model, std::vector<Segment> const& segments, std::vector<Move> const& moves,
             Readback const& readback);

}  // namespace flexspec
#pragma GCC visibility pop
