"""Shares of a model, and the memory plan of several cards."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexspec import OutOfMemoryError
from flexspec.backends import Job
from flexspec.backends.flexflow.families import shape_of
from flexspec.backends.flexflow.memory import plan
from flexspec.backends.flexflow.split import Split
from flexspec.backends.flexflow.tuned_layout import TunedLayout
from flexspec.system import memory
from flexspec.system.memory import MIB
from tests.device import counters
from tests.support import child
from tests.support.models import save_zeros
from tests.support.shapes import LLAMA_7B, LLAMA_65B, LLAMA_68M, OPT_30B, OPT_125M, llama


def planned(configs, free_mib, tensor=1, pipeline=1, **options):
    least = TunedLayout(
        tuple(map(shape_of, configs)), "float16", 2048, split=Split(tensor, pipeline)
    )
    job = Job([], tensor_parallel=tensor, pipeline_parallel=pipeline, **options)
    return plan(least, job, *(mib * MIB for mib in free_mib))


@given(
    tensor=st.integers(1, 8),
    pipeline=st.integers(1, 5),
    keys=st.sampled_from([1, 2, 3, 4, 8]),
    group=st.sampled_from([1, 2, 3, 8]),
    inner=st.integers(1, 300),
    layers=st.integers(1, 9),
)
def test_shards_cover_a_model_once(tensor, pipeline, keys, group, inner, layers):
    config = llama(64, inner, layers, keys * group, vocab=inner + 5)
    shape = shape_of(config | dict(num_key_value_heads=keys, head_dim=64))
    split = Split(tensor, pipeline)
    if any(split.misfits(shape)):
        return
    shards = split.shards(shape)
    assert [layer for shard in shards[::tensor] for layer in shard.layers] == list(range(layers))
    assert {len(shard.layers) for shard in shards} <= {layers // pipeline, -(-layers // pipeline)}
    for width, total in dict(heads=shape.heads, inner=inner, tokens=shape.vocab).items():
        shares = [getattr(shard, width) for shard in shards[-tensor:]]
        assert all(shares)
        assert [each for share in shares for each in share] == list(range(total))
    for shard in shards:
        own_group = len(shard.heads) // len(shard.kv_heads)
        served = [shard.kv_heads[i // own_group] for i in range(len(shard.heads))]
        assert served == [head // group for head in shard.heads]


@pytest.mark.parametrize(
    ("heads", "keys", "tensor", "choices"),
    [(12, 12, 8, "1, 2, 3, 4, 6, 12"), (9, 3, 2, "1, 3, 9"), (12, 4, 3, "1, 2, 4, 12")],
)
def test_a_degree_that_does_not_divide_the_heads_gets_those_that_do(heads, keys, tensor, choices):
    shape = shape_of(llama(64 * heads, 256, 2, heads) | dict(num_key_value_heads=keys))
    [(reason, fix)] = Split(tensor).misfits(shape)
    assert f"tensor_parallel={tensor} does not divide its {heads} heads" in reason
    assert fix.startswith(f"Choose from {choices}, or")


@pytest.mark.parametrize("configs", [[LLAMA_65B, LLAMA_68M], [OPT_30B, OPT_125M]])
@pytest.mark.parametrize(("tensor", "pipeline"), [(8, 1), (1, 8), (4, 2)])
def test_a_target_too_large_for_one_card_fits_on_eight(configs, tensor, pipeline):
    with pytest.raises(OutOfMemoryError, match="use more GPUs"):
        planned(configs, [24000])
    whole = planned(configs[:1], [200_000]).pool_mib
    first, *others = planned(configs, [24000] * 8, tensor, pipeline).pools_mib
    assert all(0.95 < pool / (whole / 8) < 1.1 for pool in others)
    assert 0 < first - min(others) < 1500


def test_the_card_that_is_short_is_named_and_its_remedy_works():
    free, options = [24000, 24000, 6000, 24000], dict(tensor=2, pipeline=2, device="cuda:1")
    with pytest.raises(OutOfMemoryError, match=r"on cuda:3: \d+ MiB needed, 6000 MiB") as raised:
        planned([LLAMA_7B], free, slots=8, **options)
    most = int(re.search(r"max_batch \(now 8\) to (\d+)", str(raised.value))[1])
    assert planned([LLAMA_7B], free, slots=most, **options).slots == most
    with pytest.raises(OutOfMemoryError):
        planned([LLAMA_7B], free, slots=most + 1, **options)
    unasked = [planned([LLAMA_7B], each, slots=None, **options) for each in (free, [24000] * 4)]
    assert [layout.slots for layout in unasked] == [1, 8]


def test_only_a_stage_that_does_not_fit_is_offloaded(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 64 * 2**30)
    layout = planned([LLAMA_65B], [80000, 48000], pipeline=2, offload=True)
    assert layout.offloaded == (0, 16)
    assert layout.offloaded_bytes == 16 * 1544 * MIB


def test_shares_of_a_vocabulary_are_aligned_for_cublas():
    sizes = [len(shard.tokens) for shard in Split(8).shards(shape_of(OPT_30B))]
    assert set(sizes) == {6280, 6288}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("config", "tensor", "pipeline"),
    [(llama(2048, 5632, 3, 32) | dict(num_key_value_heads=2), 4, 1), (OPT_125M, 2, 3)],
    ids=["llama", "opt"],
)
def test_the_plan_is_enough_for_each_card(engine_on, tmp_path, config, tensor, pipeline):
    configs, engine = [config, LLAMA_68M], engine_on(tensor * pipeline)
    folders = [save_zeros(tmp_path / str(i), **each) for i, each in enumerate(configs)]
    engine.process.call(child.skip_reading_weights)
    split = dict(tensor_parallel=tensor, pipeline_parallel=pipeline)
    engine.models(*folders, dtype="float16", slots=3, **split)
    pools = planned(configs, [32760] * tensor * pipeline, tensor, pipeline, slots=3).pools_mib
    for pool, card in zip(pools, engine.process.call(counters.by_card), strict=True):
        assert 0 <= pool - card["bytes_on_device"] / MIB <= 4
