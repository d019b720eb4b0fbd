#include "graphs.h"

namespace flexspec {
namespace {

using namespace FlexFlow;

RotaryEmbeddingMeta rope_of(Description const& decoder) {
  if (decoder.llama3_rope.empty()) return RotaryEmbeddingMeta(false);
  auto const& rope = decoder.llama3_rope;
  return RotaryEmbeddingMeta(true, rope[0], rope[1] == 1 ? "default" : "llama3", rope[1], rope[2],
                             rope[3], rope[4]);
}

// FlexFlow tells by a layer's name where shards must add up their products.
class Builder {
 public:
  Builder(FFModel& model, Description const& decoder) : model_(model), decoder_(decoder) {
    model.set_position_offset(decoder.position_offset);
    // FlexFlow fills the first input with token ids, and the second with positions.
    Tensor const tokens = input(), positions = decoder.positions ? input() : nullptr;
    residual_ = embedding(tokens, decoder.vocab, "embed_tokens");
    if (positions)
      update_ =
          embedding(positions, decoder.position_offset + decoder.positions, "embed_positions");
  }

  void add_layer(int index, bool is_offloaded) {
    std::string const layer = "layers." + std::to_string(index) + ".";
    auto const linear = [&](Tensor x, int width, char const* name, ActiMode after = AC_MODE_NONE) {
      return dense(x, width, layer + name, decoder_.qkv_bias, is_offloaded, after);
    };
    int const width = decoder_.heads * decoder_.head_size, inner = decoder_.intermediate;
    Tensor x = add_and_norm(layer + "input_layernorm");
    x = model_.inc_multiquery_self_attention_verify(
        linear(x, 3 * width, "self_attn.qkv_proj"), width, decoder_.heads, decoder_.heads,
        decoder_.head_size, decoder_.head_size, /*dropout=*/0, /*add_zero_attn=*/false, DT_NONE,
        nullptr, rope_of(decoder_), /*scaling_query=*/false, 1, /*qk_prod_scaling=*/true,
        /*position_bias=*/false, (layer + "self_attn").c_str());
    update_ = linear(x, decoder_.hidden, "self_attn.o_proj");
    x = add_and_norm(layer + "post_attention_layernorm");
    if (decoder_.gated) {
      Tensor const gate = linear(x, inner, "mlp.gate_proj");
      x = model_.sigmoid_silu_multi(gate, linear(x, inner, "mlp.up_proj"));
    } else {
      x = linear(x, inner, "mlp.up_proj", AC_MODE_RELU);
    }
    update_ = linear(x, decoder_.hidden, "mlp.down_proj");
  }

  // FlexFlow divides the width among the shards. This leaves each a whole head, so that the
  // vocabulary may have any size and no logits travel.
  void add_head(int shards) {
    dense(add_and_norm("norm"), decoder_.vocab * shards, "lm_head", false, false, AC_MODE_NONE);
  }

 private:
  Tensor input() {
    int const dims[] = {BatchConfig::max_verify_tokens_per_batch(), 1};
    return model_.create_tensor<2>(dims, DT_INT32);
  }

  Tensor embedding(Tensor ids, int rows, char const* name) {
    DataType const type = decoder_.type == Type::kFloat16 ? DT_HALF : DT_FLOAT;
    return model_.embedding(ids, rows, decoder_.hidden, AGGR_MODE_NONE, type, nullptr, nullptr,
                            name);
  }

  Tensor dense(Tensor x, int width, std::string const& name, bool has_bias, bool is_offloaded,
               ActiMode activation) {
    // For this operator only: attention would take the flag to move its scratch as well.
    model_.cpu_offload = is_offloaded;
    x = model_.dense(x, width, activation, has_bias, DT_NONE, nullptr, nullptr, nullptr,
                     REG_MODE_NONE, 0, name.c_str());
    model_.cpu_offload = false;
    return x;
  }

  Tensor add_and_norm(std::string const& name) {
    float const epsilon = decoder_.norm_epsilon;
    if (!update_)
      return model_.rms_norm(residual_, epsilon, decoder_.hidden, DT_NONE, name.c_str());
    Tensor outputs[2];
    if (decoder_.layer_norm)
      model_.residual_layer_norm(residual_, update_, nullptr, outputs, /*use_two_residuals=*/false,
                                 /*axes=*/{0}, /*elementwise_affine=*/true, epsilon,
                                 /*use_bias=*/true, /*inplace_residual=*/false, DT_NONE,
                                 name.c_str());
    else
      model_.residual_rms_norm(residual_, update_, outputs, epsilon, decoder_.hidden,
                               /*inplace_residual=*/false, DT_NONE, name.c_str());
    residual_ = outputs[0];
    return outputs[1];
  }

  FFModel& model_;
  Description const& decoder_;
  Tensor residual_, update_ = nullptr;
};

}  // namespace

void build(FFModel& model, ModelSpec const& spec, int shards) {
  int const stages = spec.shares.size() / shards;
  model.config.tensor_parallelism_degree = shards;
  model.config.pipeline_parallelism_degree = stages;
  Builder builder(model, spec.description);
  for (int stage = 0; stage < stages; stage++) {
    // FlexFlow deals its layer ids out evenly, so one id a stage lets the caller choose the cuts.
    if (stage > 0) model.set_transformer_layer_id(stage);
    Share const& share = spec.shares[stage * shards];
    for (int i = 0; i < share.layers; i++)
      builder.add_layer(share.first_layer + i, i >= share.layers - share.offloaded_layers);
  }
  builder.add_head(shards);
}

}  // namespace flexspec
