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
SMALL_CARD, LARGE_CARD = 32760, 85000
