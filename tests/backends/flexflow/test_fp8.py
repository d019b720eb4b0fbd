"""Block FP8 checkpoints on the engine, against transformers on the dequantised weights."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from flexspec import ModelError
from flexspec.backends.seam import Extension
from tests.backends.test_contract import logits_of
from tests.device import counters
from tests.support import reference
from tests.support.fp8 import LARGEST_SUBNORMAL, MAXIMAL, save_fp8
from tests.support.models import edited_copy, save_zeros
from tests.support.reference import random_tokens
from tests.support.shapes import QWEN3_8B, in_fp8
from tests.test_llm import PROMPT, assert_speculates

from .test_bfloat16 import assert_as_exact, assert_differs_only_at_near_ties, beyond_float16
from .test_families import (
    COUNT,
    NOISE,
    SEVERAL_CARDS,
    WIDE_HEADS,
    assert_every_mode,
    with_the_least_memory,
)
from .test_tuned import cost_of

# With blocks of 128, every matrix ends in half a block, and so do the stacked queries and keys.
RAGGED = dict(hidden_size=192, intermediate_size=320, num_attention_heads=3, num_hidden_layers=1)
# Two or four cards cut through blocks, and get unequal shares of the MLP.
SPLITTABLE = dict(num_hidden_layers=4, intermediate_size=320, **WIDE_HEADS)
DTYPES = ["float32", "float16", "bfloat16"]
WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def fp8(tiny, tmp_path_factory):
    """fp8(family, block, scales, **settings) is a generated checkpoint and its twin."""
    saved = {}

    def get(family="qwen3", block=(128, 128), scales="bfloat16", **settings):
        key = tiny(family, saved_as="bfloat16", **settings), block, scales
        if key not in saved:
            saved[key] = save_fp8(key[0], tmp_path_factory.mktemp("fp8"), block, scales)
        return saved[key]

    return get


def assert_passes_as_exact(model, twin, dtype, sizes):
    text = random_tokens(max(sizes))
    exact, rounded = (reference.logits(twin, text, each) for each in ("float32", dtype))
    for rows in sizes:
        assert_as_exact(logits_of(model, text[:rows]), exact, rounded)
        model.release(0)


@pytest.mark.tokens
def test_every_mode_on_one_card(engine, fp8):
    target, draft = fp8(**SPLITTABLE), fp8(noise=NOISE, **SPLITTABLE)
    assert_every_mode(engine.llm(target.folder, draft=[draft.folder] * 2), target.twin, draft.twin)


@SEVERAL_CARDS
def test_every_mode_on_several_cards(engine_on, fp8, tensor, pipeline):
    target, draft = fp8(**SPLITTABLE), fp8(noise=NOISE, **SPLITTABLE)
    split = dict(tensor_parallel=tensor, pipeline_parallel=pipeline)
    llm = engine_on(tensor * pipeline).llm(target.folder, draft=[draft.twin] * 2, **split)
    assert_every_mode(llm, target.twin, draft.twin)


def test_speculation_with_layers_offloaded(engine, fp8):
    sizes = dict(num_hidden_layers=4, intermediate_size=2048)
    target, draft = fp8(**sizes), fp8(noise=NOISE, **sizes).twin
    llm = with_the_least_memory(engine, target.folder, draft)
    result = assert_speculates(llm, target.twin, draft, PROMPT, COUNT, dict(tree=[2, 1]), [2, 1])
    assert 1.3 < result.stats.tau < 3


def test_activations_take_the_type_of_the_other_tensors(engine, fp8):
    target, draft = fp8(), fp8(noise=NOISE)
    llm = engine.llm(target.folder, dtype="auto", draft=draft.twin)
    assert engine.process.call(getattr, llm, "dtype") == "bfloat16"
    assert_differs_only_at_near_ties(llm, target.twin, "bfloat16")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_size_of_pass_with_subnormal_and_maximal_values(engine, fp8, dtype):
    ragged = fp8(max_position_embeddings=512, **RAGGED)
    codes = load_file(ragged.folder / "model.safetensors")[WEIGHT].float().abs()
    peaks = torch.nn.functional.max_pool2d(codes[None], 128, ceil_mode=True)
    assert (peaks.min(), peaks.max()) == (LARGEST_SUBNORMAL, MAXIMAL)
    # The MLP's second product has a long input, which is shared out and ends in half a block.
    long = fp8(hidden_size=64, intermediate_size=4160, num_hidden_layers=1, scales="float32")
    models = engine.models(ragged.folder, long.folder, dtype=dtype)
    assert_passes_as_exact(models[0], ragged.twin, dtype, [1, 8, 9, 32, 33, 64, 65, 256, 257])
    assert_passes_as_exact(models[1], long.twin, dtype, [1, 21, 45])


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_that_take_several_steps(engine, fp8, dtype):
    """As at real sizes: one span of two and a half steps going up, and spans of two going down."""
    wide = fp8(
        hidden_size=320, intermediate_size=11072, num_hidden_layers=1, initializer_range=0.05
    )
    [model] = engine.models(wide.folder, dtype=dtype)
    assert_passes_as_exact(model, wide.twin, dtype, [1, 21, 65])


def test_a_matrix_that_is_dequantised_in_several_slices(engine, fp8):
    sizes = dict(hidden_size=1024, intermediate_size=16512, max_position_embeddings=512)
    large = fp8(num_hidden_layers=1, initializer_range=0.02, **sizes)
    [model] = engine.models(large.folder, dtype="bfloat16")
    assert_passes_as_exact(model, large.twin, "bfloat16", [257])


@pytest.mark.emulated
def test_a_step_and_a_tree_read_the_weights_once(engine, tmp_path):
    config = in_fp8(QWEN3_8B) | dict(num_hidden_layers=1, vocab_size=128)
    [model] = engine.models(save_zeros(tmp_path, **config), dtype="bfloat16")
    weights = 4096 * (10240 + 3 * 12288)
    assert engine.process.call(counters.read)["bytes_uploaded"] < 1.02 * weights
    for rows, most in ((1, 1.05), (21, 1.9)):  # a second reading would be 2
        cost = cost_of(engine, partial(model.extend, [Extension(0, [1] * rows, rows=[])]))
        assert weights < cost["bytes_read"] + cost["bytes_written"] < most * weights


def test_other_blocks_scales_and_families(engine, fp8):
    cases = [
        fp8(block=(64, 64), scales="float32", **RAGGED),
        fp8(block=(64, 128), tie_word_embeddings=True, **RAGGED),
        fp8("qwen2", block=(128, 64), **RAGGED),
        fp8("llama", block=(256, 192), attention_bias=True, mlp_bias=True, **RAGGED),
    ]
    for model, case in zip(engine.models(*(each.folder for each in cases)), cases, strict=True):
        assert_passes_as_exact(model, case.twin, "float32", [1, 21])


def test_activations_beyond_the_range_of_float16(engine, tiny, tmp_path):
    source = tiny(saved_as="bfloat16", num_hidden_layers=1, max_position_embeddings=512)
    huge = save_fp8(edited_copy(source, tmp_path / "huge", tensors=beyond_float16), tmp_path)
    [model] = engine.models(huge.folder, dtype="bfloat16")
    assert_passes_as_exact(model, huge.twin, "bfloat16", [1, 21, 45, 65, 257])


def test_a_bad_tensor_is_named_and_nothing_is_lost(engine, fp8, tmp_path):
    good, scales = fp8(**RAGGED), f"{WEIGHT}_scale_inv"
    damages = {
        "missing": lambda weights: weights.pop(scales),
        "turned": lambda weights: weights.update({scales: weights[scales].T.contiguous()}),
        "short": lambda weights: weights.update({scales: weights[scales][:-1]}),
        "nan": lambda weights: weights[WEIGHT].view(torch.uint8)[-1, -1].fill_(0x7F),
        "negative-nan": lambda weights: weights[WEIGHT].view(torch.uint8)[5, 7].fill_(0xFF),
    }
    for name, damage in damages.items():
        with pytest.raises(ModelError, match=re.escape(WEIGHT.removeprefix("model."))):
            engine.llm(edited_copy(good.folder, tmp_path / name, tensors=damage))

    file = edited_copy(good.folder, tmp_path / "unannounced") / "config.json"
    config = json.loads(file.read_text())
    del config["quantization_config"]
    file.write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"layers\.0\.\w+\.\w+_proj\.weight"):
        engine.llm(file.parent)

    result = engine.llm(good.folder).generate(PROMPT, max_new_tokens=3)
    assert result.token_ids == reference.greedy(good.twin, PROMPT, 3)
