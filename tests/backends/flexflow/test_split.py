"""Shares of a model, and the memory plan of several cards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flexspec import OutOfMemoryError
from flexspec.backends.flexflow.families import describe
from flexspec.backends.flexflow.split import Split
from flexspec.system import memory
from flexspec.system.memory import MIB
from tests.support.shapes import LLAMA_7B, LLAMA_65B, LLAMA_68M, OPT_30B, OPT_125M, llama

from .test_memory import assert_planned_is_taken, planned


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
    shape = describe(config | dict(num_key_value_heads=keys, head_dim=64))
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
    shape = describe(llama(64 * heads, 256, 2, heads) | dict(num_key_value_heads=keys))
    [(reason, fix)] = Split(tensor).misfits(shape)
    assert f"tensor_parallel={tensor} does not divide its {heads} heads" in reason
    assert fix.startswith(f"Choose from {choices}, or")


@pytest.mark.parametrize("configs", [[LLAMA_65B, LLAMA_68M], [OPT_30B, OPT_125M]])
@pytest.mark.parametrize(("tensor", "pipeline"), [(8, 1), (1, 8), (4, 2)])
def test_a_target_too_large_for_one_card_fits_on_eight(engine_arch, configs, tensor, pipeline):
    with pytest.raises(OutOfMemoryError, match="use more GPUs"):
        planned(configs, [24000])
    whole = planned(configs[:1], [200_000]).pool_mib
    first, *others = planned(configs, [24000] * 8, tensor=tensor, pipeline=pipeline).pools_mib
    assert all(0.95 < pool / (whole / 8) < 1.1 for pool in others)
    assert 0 < first - min(others) < 1500


def test_the_card_that_is_short_is_named_and_bounds_the_cache(engine_arch):
    options = dict(tensor=2, pipeline=2, device="cuda:1", slots=8)
    with pytest.raises(OutOfMemoryError, match=r"on cuda:3: \d+ MiB needed, 4000 MiB"):
        planned([LLAMA_7B], [24000, 24000, 4000, 24000], **options)
    short = planned([LLAMA_7B], [24000, 24000, 6000, 24000], **options)
    assert short.pools_mib[2] + short.outside_mib in range(5995, 6001)
    assert (
        2048
        < short.cache_tokens
        < 8 * 2048
        <= planned([LLAMA_7B], [24000] * 4, **options).cache_tokens
    )


def test_only_a_stage_that_does_not_fit_is_offloaded(engine_arch, monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 64 * 2**30)
    layout = planned([LLAMA_65B], [80000, 48000], pipeline=2, offload=True)
    assert layout.offloaded == (0, 16)
    assert layout.offloaded_bytes == 16 * 1544 * MIB


def test_shares_of_a_vocabulary_are_aligned_for_cublas():
    sizes = [len(shard.tokens) for shard in Split(8).shards(describe(OPT_30B))]
    assert set(sizes) == {6280, 6288}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("config", "tensor", "pipeline"),
    [(llama(2048, 5632, 3, 32) | dict(num_key_value_heads=2), 4, 1), (OPT_125M, 2, 3)],
    ids=["llama", "opt"],
)
def test_the_plan_is_enough_for_each_card(engine_on, tmp_path, config, tensor, pipeline):
    engine = engine_on(tensor * pipeline)
    assert_planned_is_taken(engine.process, tmp_path, [config, LLAMA_68M], tensor, pipeline)
