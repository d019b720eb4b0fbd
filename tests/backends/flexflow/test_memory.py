"""The planned pool must hold the model: Legion aborts when it does not."""

import pytest

from flexspec import BackendError
from flexspec.backends.flexflow.llama import shape_of
from flexspec.backends.flexflow.memory import MIB, Limits, most_slots, plan_pool_mib, spare_slots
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


@pytest.mark.parametrize(("free_gib", "spare"), [(8, 0), (20, 0), (32, 1), (80, 7)])
def test_slots_that_nobody_asked_for_leave_room_on_the_card(free_gib, spare):
    limits = Limits(1, 4608, 128)  # 2.25 GiB a slot, beside 12.6 of weights
    assert spare_slots([shape_of(LLAMA_7B)], limits, "float16", free_gib * 2**30) == spare


def test_too_many_slots_are_named():
    shapes = [shape_of(LLAMA_7B)]
    assert (most_slots(shapes, 1024), most_slots(shapes, 10752)) == (64, 48)
    with pytest.raises(BackendError, match=r"lower max_batch \(now 16\)"):
        plan_pool_mib(shapes, Limits(16, 4608, 128), "float16", 32 * 2**30)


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
    [model] = process.make(child.open_models, "flexflow", folder, dtype=dtype, slots=3)
    assert model.extend([Extension(0, [0] * 128)])[0].ids.shape == (128, 1)
