#include "llama.h"

namespace flexspec {

using namespace FlexFlow;

void build_llama(FFModel& model, LlamaShape const& shape) {
  int const attention_width = shape.heads * shape.head_size;
  RotaryEmbeddingMeta const rope(
      true, shape.rope_theta, shape.rope_factor == 1 ? "default" : "llama3", shape.rope_factor,
      shape.rope_low_frequency, shape.rope_high_frequency, shape.rope_original_context);
  auto dense = [&](Tensor input, int width, std::string const& name) {
    return model.dense(input, width, AC_MODE_NONE, /*use_bias=*/false, DT_NONE, nullptr, nullptr,
                       nullptr, REG_MODE_NONE, 0, name.c_str());
  };

  int const token_dims[] = {BatchConfig::max_verify_tokens_per_batch(), 1};
  Tensor residual = model.embedding(model.create_tensor<2>(token_dims, DT_INT32), shape.vocab,
                                    shape.hidden, AGGR_MODE_NONE, shape.half ? DT_HALF : DT_FLOAT,
                                    nullptr, nullptr, "embed_tokens");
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
    model.set_transformer_layer_id(i);
    std::string const layer = "layers." + std::to_string(i) + ".";
    Tensor x = add_and_norm(update, layer + "input_layernorm");
    x = dense(x, 3 * attention_width, layer + "self_attn.qkv_proj");
    x = model.inc_multiquery_self_attention_verify(
        x, attention_width, shape.heads, shape.heads, shape.head_size, shape.head_size,
        /*dropout=*/0, /*add_zero_attn=*/false, DT_NONE, nullptr, rope, /*scaling_query=*/false, 1,
        /*qk_prod_scaling=*/true, /*position_bias=*/false, (layer + "self_attn").c_str());
    x = dense(x, shape.hidden, layer + "self_attn.o_proj");
    x = add_and_norm(x, layer + "post_attention_layernorm");
    Tensor const gate = dense(x, shape.intermediate, layer + "mlp.gate_proj");
    Tensor const up = dense(x, shape.intermediate, layer + "mlp.up_proj");
    update = dense(model.sigmoid_silu_multi(gate, up), shape.hidden, layer + "mlp.down_proj");
  }
  dense(add_and_norm(update, "norm"), shape.vocab, "lm_head");
}

}  // namespace flexspec
