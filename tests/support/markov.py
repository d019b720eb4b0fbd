"""Real LLaMA checkpoints whose next token depends only on the last one, by a table."""

import numpy as np
import torch
import transformers

from .models import TINY, byte_tokenizer


def save_markov(folder, table, tokenizer=None, **config):
    """`table[a][b]` is the probability that b follows a."""
    table = torch.tensor(np.asarray(table), dtype=torch.float32)
    vocab = len(table)
    hidden = max(64, -(-vocab // 64) * 64)
    sizes = dict(vocab_size=vocab, hidden_size=hidden, num_hidden_layers=1, intermediate_size=64)
    heads = dict(num_attention_heads=1, head_dim=64, rms_norm_eps=1e-12)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | sizes | heads | config))
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(vocab, hidden))
        model.lm_head.weight.zero_()[:, :vocab] = table.clamp(min=1e-20).log().T / hidden**0.5
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def save_recital(folder, tokens, vocab=256, **options):
    """A model that goes round and round `tokens`, which must all differ."""
    assert len(set(tokens)) == len(tokens)
    table = np.zeros((vocab, vocab))
    table[:, tokens[0]] = 1e-3
    table[tokens, np.roll(tokens, -1)] = 1
    return save_markov(folder, table, **options)
