from ..config import Config, positive
from ..description import Description


def describe(config: Config) -> Description:
    hidden = positive(config, "hidden_size", int)
    heads = positive(config, "num_attention_heads", int)
    layers = positive(config, "num_hidden_layers", int)
    context = positive(config, "max_position_embeddings", int, 2048)
    activation = config.get("activation_function", "relu")
    return Description(
        vocab=positive(config, "vocab_size", int),
        hidden=hidden,
        intermediate=positive(config, "ffn_dim", int),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        context=context,
        norm_epsilon=1e-5,
        windows=(0,) * layers,
        tied_head=bool(config.get("tie_word_embeddings", True)),
        positions=context,
        position_offset=2,
        layer_norm=True,
        gated=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        prefixes=("model.decoder.", "decoder."),
        renamed=(
            ("input_layernorm", "self_attn_layer_norm"),
            ("self_attn.o_proj", "self_attn.out_proj"),
            ("post_attention_layernorm", "final_layer_norm"),
            ("mlp.up_proj", "fc1"),
            ("mlp.down_proj", "fc2"),
            ("norm", "final_layer_norm"),
        ),
    ).declining(
        {
            f"hidden size {hidden} over {heads} heads": hidden % heads,
            f"activation {activation!r}": activation != "relu",
            "norms after attention": not config.get("do_layer_norm_before", True),
            "projected embeddings": config.get("word_embed_proj_dim") not in (None, hidden),
            "no final norm": config.get("_remove_final_layer_norm"),
            "no biases": not config.get("enable_bias", True),
            "norms without weights": not config.get("layer_norm_elementwise_affine", True),
        }
    )
