// The tuned forward pass: our own kernels and cuBLAS on one stream a card, without Legion. Calls
// may come from any thread, but only one at a time. They throw std::bad_alloc when a card is full.
#pragma once

#include <array>

#include "../engine.h"

#pragma GCC visibility push(default)
namespace flexspec::tuned {

// Shared by every model in the process.
struct Settings {
  int gpu;         // CUDA's index of the first card; the others follow it
  int tensor;      // cards in a stage
  int pipeline;    // stages
  int patience;    // seconds after which a pass whose cards wait for each other has failed
  int slots;       // requests with a KV cache
  int cells;       // KV entries per slot
  int tree_nodes;  // of a tree that branches
  int rows;        // tokens per pass, a multiple of 32
  bool graphs, graph_upload;
};

// New nodes for one slot, whose cache holds `committed` cells and then the nodes of a tree.
struct Extension {
  int slot;
  int committed;
  std::vector<int32_t> parents;  // of every node, old and new; -1 is the committed text
  std::vector<int32_t> tokens;   // of the new nodes
  std::vector<int32_t> asked;    // which of `tokens` to score, in ascending order
  // Cells to copy, as source and destination. They move in order, before anything is written.
  std::vector<std::array<int32_t, 2>> moves;
};

// The caller's memory, with an entry for each row asked, in order.
struct Scores {
  int top_k;
  int32_t* ids;     // [rows][top_k], best first; a tie goes to the lower id
  float* logprobs;  // [rows][top_k]
  void* logits;     // [rows][vocab] in the model's type, or null
};

void start(Settings const& settings);

// As in engine.h, but a model is one shard, on the first card, or a shard for each card. A shard
// has its stage's layers, numbered from 0, and its share of their heads, of their inner width and
// of the vocabulary. A model takes its memory when it is first used.
int add_llama(std::vector<LlamaShape> const& shards);
int add_opt(std::vector<OptShape> const& shards);
void set_weight(int model, int card, std::string const& layer, bool is_bias, void const* data,
                size_t bytes);
void prepare(int model);

// Takes as many passes as the rows need. If a capture fails, this call returns the reason, and the
// stage goes on without graphs.
std::string forward(int model, std::vector<Extension> const& extensions, Scores scores);

}  // namespace flexspec::tuned
#pragma GCC visibility pop
