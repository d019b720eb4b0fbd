"""The planned pool must hold the model: Legion aborts when it does not."""

import pytest

from flexspec.backends.flexflow.llama import shape_of
from flexspec.backends.flexflow.memory import MIB, Limits, plan_pool_mib
from flexspec.backends.seam import Extension
from tests.device.install import Card, environment
from tests.support import child
from tests.support.models import TINY, save_zeros

LLAMA_7B = dict(
    vocab_size=32000,
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
)


def test_a_7b_pool_is_little_more_than_its_weights_and_cache():
    pool = plan_pool_mib([shape_of(LLAMA_7B)], Limits(1, 2560, 128), "float16", 2**40) * MIB
    weights, cache = 2 * 6_738_415_616, 2560 * 32 * 2 * 4096 * 2
    assert weights + cache < pool < 1.03 * (weights + cache)


@pytest.mark.engine
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (LLAMA_7B | dict(num_hidden_layers=4), "float16"),
        (LLAMA_7B | dict(num_hidden_layers=2, vocab_size=128256, head_dim=64), "float32"),
        (TINY | dict(num_hidden_layers=100), "float16"),
    ],
    ids=["7b-width", "large-vocabulary", "100-layers"],
)
def test_the_plan_is_enough(engine_arch, start_process, tmp_path, config, dtype):
    process = start_process(environment(Card(engine_arch, memory=80_000, compute=False)))
    folder = save_zeros(tmp_path, **config)
    [model] = process.make(child.open_models, "flexflow", folder, dtype=dtype)
    assert model.extend([Extension(0, [0] * 128)])[0].ids.shape == (128, 1)
