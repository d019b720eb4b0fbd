// LLaMA and OPT as one kind of decoder, with the sizes of one card's share.
#pragma once

#include "../engine.h"

namespace flexspec::tuned {

struct Architecture : Shape {
  explicit Architecture(LlamaShape const& shape);
  explicit Architecture(OptShape const& shape);

  // OPT has biases, layer norms, a position table and ReLU. LLaMA has RMS norms, rotary
  // embeddings and a gated SiLU.
  bool is_opt;
  int kv_heads;
  float norm_epsilon;
  int position_rows = 0, position_offset = 0;
  std::vector<float> frequencies;  // of the rotary embedding

  // The first stage has the embedding and the last the head, each for `vocab` of the tokens.
  bool is_first_stage = true, is_last_stage = true;
  int first_token = 0, whole_vocab = vocab;

  size_t item_bytes() const { return half ? 2 : 4; }
  int group() const { return heads / kv_heads; }
  int attention_width() const { return heads * head_size; }
  int qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
  int up_width() const { return is_opt ? intermediate : 2 * intermediate; }
};

}  // namespace flexspec::tuned
