// A decoder with the sizes of one card's share.
#pragma once

#include "../engine.h"
#include "batch.h"

namespace flexspec::tuned {

struct Architecture : Description {
  Architecture(Description const& whole, Share const& share)
      : Description(whole),
        first_layer(share.first_layer),
        offloaded_layers(share.offloaded_layers),
        first_token(share.first_token),
        whole_vocab(whole.vocab),
        is_last_stage(share.first_layer + share.layers == whole.layers) {
    layers = share.layers, heads = share.heads, kv_heads = share.kv_heads;
    intermediate = share.intermediate, vocab = share.vocab;
  }

  // The first stage has the embedding and the last the head, each for `vocab` of the tokens.
  int first_layer, offloaded_layers, first_token, whole_vocab;
  bool is_last_stage, is_first_stage = first_layer == 0;

  size_t item_bytes() const { return bytes_of(type); }
  // How many positions a token sees in one of its layers.
  int window(int layer) const {
    int const own = windows.at(first_layer + layer);
    return own ? own : INT32_MAX;
  }
  int group() const { return heads / kv_heads; }
  int attention_width() const { return heads * head_size; }
  int qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
  int up_width() const { return gated ? 2 * intermediate : intermediate; }

  // A page of the KV cache is [layer][keys, then values][key head][cell][head size].
  size_t cell_bytes() const { return head_size * item_bytes(); }
  size_t layer_bytes_in_page() const { return 2 * kv_heads * kPageCells * cell_bytes(); }
  size_t page_bytes() const { return layers * layer_bytes_in_page(); }
};

}  // namespace flexspec::tuned
