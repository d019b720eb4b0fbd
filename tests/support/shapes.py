"""The sizes of published models, and the MiB of two cards."""


def llama(hidden, intermediate, layers, heads, vocab=32000):
    return dict(
        model_type="llama",
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=2048,
    )


def qwen3(hidden, intermediate, layers, heads, key_heads, vocab=151936, tied=False):
    return llama(hidden, intermediate, layers, heads, vocab) | dict(
        model_type="qwen3",
        num_key_value_heads=key_heads,
        head_dim=128,
        tie_word_embeddings=tied,
        max_position_embeddings=40960,
        rope_theta=1e6,
        dtype="bfloat16",
    )


def in_fp8(config):
    settings = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic")
    return config | dict(quantization_config=settings | dict(weight_block_size=[128, 128]))


def _opt(hidden, layers, heads):
    return dict(
        model_type="opt",
        vocab_size=50272,
        hidden_size=hidden,
        ffn_dim=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=2048,
    )


LLAMA_68M, LLAMA_7B = llama(768, 3072, 2, 12), llama(4096, 11008, 32, 32)
OPT_125M, OPT_13B = _opt(768, 12, 12), _opt(5120, 40, 40)
LLAMA_65B, OPT_30B = llama(8192, 22016, 80, 64), _opt(7168, 48, 56)
QWEN3_06B, QWEN3_8B = qwen3(1024, 3072, 28, 16, 8, tied=True), qwen3(4096, 12288, 36, 32, 8)
SMALL_CARD, LARGE_CARD = 32760, 85000
