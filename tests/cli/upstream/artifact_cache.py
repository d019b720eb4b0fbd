"""The SpecInfer artifact's four models: their ids and depths, with narrow random weights.

Random logits nearly tie every few dozen tokens, and float16 then flips one. So each model's
last layer is fitted, until it ranks the tokens of a chosen text clearly.
"""

import re
from contextlib import contextmanager

import numpy as np
import torch
import transformers

from tests.support.flexflow_cache import add_to_cache, save_cacheable
from tests.support.models import VOCAB

PROMPT = "Three tips for staying healthy are: "
LENGTH = 128
MARGIN = 0.2  # between logits; ten times what float16 moves them by
# By family: (id, layers) of the target, then of its drafter.
PAIRS = {
    "llama": [("huggyllama/llama-7b", 32), ("JackFram/llama-68m", 2)],
    "opt": [("facebook/opt-13b", 40), ("facebook/opt-125m", 12)],
}
NARROW = {
    "llama": dict(intermediate_size=256),
    "opt": dict(ffn_dim=256, word_embed_proj_dim=64),
}
# Few enough that each recurs with other successors, which only attention can tell apart.
_TOKENS = np.arange(VOCAB - 40, VOCAB)
# llama-68m is also a target, up to this length. Past a mistake, it is off the fitted text.
_FIRST_MISTAKE = 31


def build(folder):
    """Fills `folder`/flexflow_cache. Returns, by id, the same model for transformers."""
    sources = {}
    for family, pair in PAIRS.items():
        for seed, (model_id, layers) in enumerate(pair):
            source = sources[model_id] = save_cacheable(
                folder / model_id,
                family,
                seed=seed,
                num_hidden_layers=layers,
                hidden_size=64,
                num_attention_heads=1,
                max_position_embeddings=2048,
                **NARROW[family],
            )
            _fit(source, is_drafter=bool(seed))
            add_to_cache(folder / "flexflow_cache", model_id, source, names="old")
    return sources


def prompt_ids(source):
    return transformers.AutoTokenizer.from_pretrained(source).encode(PROMPT)


def _rankings(is_drafter):
    """The text, and at each of its positions the three best tokens in order."""
    random = np.random.default_rng(0)
    choices = np.array([random.choice(_TOKENS, 4, replace=False) for _ in range(LENGTH)])
    orders = np.array([[0, 1, 2], [1, 0, 2], [1, 2, 3]])  # right, right as second choice, wrong
    kinds = random.choice(3, LENGTH, p=[0.7, 0.2, 0.1])
    kinds[: _FIRST_MISTAKE + 1] = [0] * _FIRST_MISTAKE + [2]
    ranked = np.take_along_axis(choices, orders[kinds], 1) if is_drafter else choices[:, :1]
    return choices[:, 0].tolist(), torch.tensor(ranked)


def _fit(source, is_drafter):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()
    # At full strength, dozens of random layers would make all positions look alike.
    for name, parameter in model.named_parameters():
        if re.search(r"o_proj|out_proj|down_proj|fc2", name):
            parameter.data *= 0.7 / model.config.num_hidden_layers**0.5
    prompt = prompt_ids(source)
    text, ranked = _rankings(is_drafter)
    ids, ranked = torch.tensor([prompt + text[len(prompt) :]]), ranked[len(prompt) :]
    with _only_last_layer(model, ids) as layer:
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.004, betas=(0.9, 0.95))
        for _ in range(2000):
            logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
            best, others = logits.gather(1, ranked), logits.scatter(1, ranked, -torch.inf)
            gaps = torch.cat([-best.diff(), best[:, -1:] - others], 1)
            if gaps.min() > MARGIN:
                break
            optimizer.zero_grad()
            (2 * MARGIN - gaps).relu().square().sum().backward()
            optimizer.step()
    assert gaps.min() > MARGIN, f"{source} did not learn its text"
    model.half().save_pretrained(source)


@contextmanager
def _only_last_layer(model, ids):
    """The layers below it run once, since they do not change."""
    decoder = model.get_decoder()
    layers = decoder.layers
    with torch.no_grad():
        below = model(ids, output_hidden_states=True).hidden_states[-2]
    decoder.layers = layers[-1:]
    with layers[-1].register_forward_pre_hook(lambda _, arguments: (below, *arguments[1:])):
        yield layers[-1]
    decoder.layers = layers
