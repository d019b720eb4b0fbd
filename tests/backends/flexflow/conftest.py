import pytest

from tests.conftest import Backend

# Four heads and four layers. The LLaMA has fewer key heads than the largest degree has cards.
SPLITTABLE = {
    "llama": dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64),
    "opt": dict(num_attention_heads=4, hidden_size=256, word_embed_proj_dim=256, init_std=0.07),
}


@pytest.fixture
def splittable(tiny):
    def get(family="llama", **settings):
        return tiny(family, **{"num_hidden_layers": 4} | SPLITTABLE[family] | settings)

    return get


@pytest.fixture
def engine_on(cards, start_process):
    """engine_on(n, variables, **settings) is a new process that sees n cards."""

    def start(count, variables=None, **settings):
        return Backend("flexflow", start_process(cards(count, **settings) | (variables or {})))

    return start
