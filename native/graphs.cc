#include "graphs.h"

namespace flexspec {
namespace {

using namespace FlexFlow;

// The parts that the families share.
class Builder {
 public:
  Builder(FFModel& model, Shape const& shape, Spread const& spread, bool has_biases)
      : model_(model), shape_(shape), spread_(spread), has_biases_(has_biases) {
    model.config.tensor_parallelism_degree = spread.shards;
    model.config.pipeline_parallelism_degree = spread.stages();
  }

  // FlexFlow fills the first input with token ids, and the second with positions.
  Tensor input() {
    int const dims[] = {BatchConfig::max_verify_tokens_per_batch(), 1};
    return model_.create_tensor<2>(dims, DT_INT32);
  }

  Tensor embedding(Tensor ids, int rows, char const* name) {
    return model_.embedding(ids, rows, shape_.hidden, AGGR_MODE_NONE,
                            shape_.half ? DT_HALF : DT_FLOAT, nullptr, nullptr, name);
  }

  // Returns the prefix of the layer's names.
  std::string begin_layer(int index) {
    // FlexFlow deals its layer ids out evenly, so one id a stage lets the caller choose the cuts.
    if (index == end_of_stage()) model_.set_transformer_layer_id(++stage_);
    is_offloaded_ = index >= end_of_stage() - shape_.offloaded_layers;
    return "layers." + std::to_string(index) + ".";
  }

  Tensor dense(Tensor x, int width, std::string const& name, ActiMode activation = AC_MODE_NONE) {
    // For this operator only: attention would take the flag to move its scratch as well.
    model_.cpu_offload = is_offloaded_;
    x = model_.dense(x, width, activation, has_biases_, DT_NONE, nullptr, nullptr, nullptr,
                     REG_MODE_NONE, 0, name.c_str());
    model_.cpu_offload = false;
    return x;
  }

  // Up to the output projection.
  Tensor attention(Tensor x, std::string const& name, RotaryEmbeddingMeta const& rope) {
    int const width = shape_.heads * shape_.head_size;
    return model_.inc_multiquery_self_attention_verify(
        dense(x, 3 * width, name + ".qkv_proj"), width, shape_.heads, shape_.heads,
        shape_.head_size, shape_.head_size, /*dropout=*/0, /*add_zero_attn=*/false, DT_NONE,
        nullptr, rope, /*scaling_query=*/false, 1, /*qk_prod_scaling=*/true,
        /*position_bias=*/false, name.c_str());
  }

  void head(Tensor x) {
    is_offloaded_ = has_biases_ = false;
    // FlexFlow divides the width among the shards. This leaves each a whole head, so that the
    // vocabulary may have any size and no logits travel.
    dense(x, shape_.vocab * spread_.shards, "lm_head");
  }

 private:
  int end_of_stage() const {
    return stage_ + 1 < spread_.stages() ? spread_.later_stages[stage_] : shape_.layers;
  }

  FFModel& model_;
  Shape const& shape_;
  Spread const& spread_;
  int stage_ = 0;
  bool has_biases_;
  bool is_offloaded_ = false;
};

}  // namespace

void build(FFModel& model, LlamaShape const& shape, Spread const& spread) {
  Builder add(model, shape, spread, /*has_biases=*/false);
  RotaryEmbeddingMeta const rope(
      true, shape.rope_theta, shape.rope_factor == 1 ? "default" : "llama3", shape.rope_factor,
      shape.rope_low_frequency, shape.rope_high_frequency, shape.rope_original_context);

  Tensor residual = add.embedding(add.input(), shape.vocab, "embed_tokens");
  auto add_and_norm = [&](Tensor update, std::string const& name) {
    if (!update)
      return model.rms_norm(residual, shape.norm_epsilon, shape.hidden, DT_NONE, name.c_str());
    Tensor outputs[2];
    model.residual_rms_norm(residual, update, outputs, shape.norm_epsilon, shape.hidden,
                            /*inplace_residual=*/false, DT_NONE, name.c_str());
    residual = outputs[0];
    return outputs[1];
  };

  Tensor update = nullptr;
  for (int i = 0; i < shape.layers; i++) {
    std::string const layer = add.begin_layer(i);
    Tensor x = add_and_norm(update, layer + "input_layernorm");
    x = add.attention(x, layer + "self_attn", rope);
    x = add.dense(x, shape.hidden, layer + "self_attn.o_proj");
    x = add_and_norm(x, layer + "post_attention_layernorm");
    Tensor const gate = add.dense(x, shape.intermediate, layer + "mlp.gate_proj");
    Tensor const up = add.dense(x, shape.intermediate, layer + "mlp.up_proj");
    update = add.dense(model.sigmoid_silu_multi(gate, up), shape.hidden, layer + "mlp.down_proj");
  }
  add.head(add_and_norm(update, "norm"));
}

void build(FFModel& model, OptShape const& shape, Spread const& spread) {
  constexpr float kNormEpsilon = 1e-5;
  Builder add(model, shape, spread, /*has_biases=*/true);
  model.set_position_offset(shape.position_offset);

  Tensor const tokens = add.input(), positions = add.input();
  Tensor residual = add.embedding(tokens, shape.vocab, "embed_tokens");
  auto add_and_norm = [&](Tensor update, std::string const& name) {
    Tensor outputs[2];
    model.residual_layer_norm(residual, update, nullptr, outputs, /*use_two_residuals=*/false,
                              /*axes=*/{0}, /*elementwise_affine=*/true, kNormEpsilon,
                              /*use_bias=*/true, /*inplace_residual=*/false, DT_NONE, name.c_str());
    residual = outputs[0];
    return outputs[1];
  };

  Tensor update =
      add.embedding(positions, shape.position_offset + shape.positions, "embed_positions");
  for (int i = 0; i < shape.layers; i++) {
    std::string const layer = add.begin_layer(i);
    Tensor x = add_and_norm(update, layer + "self_attn_layer_norm");
    x = add.attention(x, layer + "self_attn", RotaryEmbeddingMeta(false));
    x = add.dense(x, shape.hidden, layer + "self_attn.out_proj");
    x = add_and_norm(x, layer + "final_layer_norm");
    x = add.dense(x, shape.intermediate, layer + "fc1", AC_MODE_RELU);
    update = add.dense(x, shape.hidden, layer + "fc2");
  }
  add.head(add_and_norm(update, "final_layer_norm"));
}

}  // namespace flexspec
