"""Qwen3, Qwen2, Mistral and LLaMA's variants on the engine, against transformers."""

import itertools
import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flexspec import OutOfMemoryError
from flexspec.backends.seam import Extension
from tests.backends.test_contract import logits_of
from tests.support import reference
from tests.support.models import edited_copy
from tests.support.reference import random_tokens
from tests.test_llm import PROMPT, assert_speculates

from .test_gpus import degrees

ABSENT = object()
COUNT, WIDTHS, NOISE = 16, [3, 2, 1], 0.06
# Two chains take turns, so that a node's place in the cache is not its position.
FORK = [-1, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
SIDE_BRANCH = [0, 2, 4, 6, 8, 10]

WIDE_HEADS = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64)
FULL, SLIDING = "full_attention", "sliding_attention"
# The second half of Qwen3's layers has other windows than the first, for a pipeline to mix up.
TARGETS = {
    "qwen3": dict(
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=6,
        layer_types=[FULL, SLIDING, SLIDING, FULL],
    ),
    "mistral": dict(sliding_window=3),
}
SEVERAL_CARDS = degrees((2, 1), (1, 2), (4, 1), (1, 4), (2, 2))


@pytest.fixture
def configured(tmp_path):
    """configured(folder, **keys) is a copy whose config.json has those keys, or lacks them."""
    numbers = itertools.count()

    def copy(source, **keys):
        file = edited_copy(source, tmp_path / str(next(numbers))) / "config.json"
        config = json.loads(file.read_text()) | keys
        file.write_text(json.dumps({k: v for k, v in config.items() if v is not ABSENT}))
        return file.parent

    return copy


def assert_all_follow(engine, folders, context):
    """A prompt, a tree, and two steps after its side branch. `folders` has them by name."""
    text, tokens = random_tokens(context), random_tokens(len(FORK), seed=1)
    models = engine.models(*folders.values(), max_length=context + 16)
    for model, (name, folder) in zip(models, folders.items(), strict=True):
        found = [logits_of(model, text)]
        model.keep(0, range(context))
        found.append(logits_of(model, tokens, FORK))
        model.keep(0, SIDE_BRANCH)
        found += [logits_of(model, [token]) for token in (5, 6)]
        expected = [
            reference.logits(folder, text),
            reference.tree_logits(folder, text, tokens, FORK),
            reference.logits(folder, [*text, *(tokens[node] for node in SIDE_BRANCH), 5, 6])[-2:],
        ]
        assert_allclose(np.vstack(found), np.vstack(expected), atol=1e-3, rtol=0, err_msg=name)


def assert_all_differ(folders, context):
    """So that no case passes for another whose setting the engine has mistaken it for."""
    rows = {name: reference.logits(each, random_tokens(context)) for name, each in folders.items()}
    for first, second in itertools.combinations(rows, 2):
        assert np.abs(rows[first] - rows[second]).max() > 0.02, (first, second)


def assert_every_mode(llm, target, draft):
    """`llm` has the drafter twice, to make a cascade. In a tree the two merge."""
    for mode in ("incr", "cascade", "auto"):
        result = llm.generate(PROMPT, mode=mode, max_new_tokens=COUNT)
        assert (result.kernels, result.mode) == ("tuned", mode)
        assert result.token_ids == reference.greedy(target, PROMPT, COUNT)
        assert mode != "cascade" or 1.3 < result.stats.tau < 5
    chain = assert_speculates(llm, target, draft, PROMPT, COUNT, dict(gamma=3), [1, 1, 1]).stats
    tree = assert_speculates(llm, target, draft, PROMPT, COUNT, dict(tree=WIDTHS), WIDTHS).stats
    assert 1.3 < chain.tau < 3.5
    assert tree.side_branches


def with_the_least_memory(engine, target, draft):
    """An LLM under the lowest ceiling that offload allows, which the layers must not fit."""
    options = dict(draft=draft, max_length=32, max_batch=1)
    with pytest.raises(OutOfMemoryError) as refusal:
        engine.llm(target, offload=True, max_gpu_memory=1, **options)
    options["max_gpu_memory"] = int(
        re.search(r"raise that ceiling to (\d+)", str(refusal.value))[1]
    )
    with pytest.raises(OutOfMemoryError, match="offload=True"):
        engine.llm(target, **options)
    return engine.llm(target, offload=True, **options)


def pair_of(tiny, family, **settings):
    settings |= WIDE_HEADS | TARGETS[family]
    return [tiny(family, num_hidden_layers=4, noise=noise, **settings) for noise in (0, NOISE)]


@pytest.mark.tokens
@pytest.mark.parametrize("family", TARGETS)
def test_every_mode_on_one_card(engine, tiny, family):
    target, draft = pair_of(tiny, family)
    assert_every_mode(engine.llm(target, draft=[draft, draft]), target, draft)


@pytest.mark.parametrize("family", TARGETS)
@SEVERAL_CARDS
def test_every_mode_on_several_cards(engine_on, tiny, family, tensor, pipeline):
    target, draft = pair_of(tiny, family)
    split = dict(tensor_parallel=tensor, pipeline_parallel=pipeline)
    llm = engine_on(tensor * pipeline).llm(target, draft=[draft, draft], **split)
    assert_every_mode(llm, target, draft)


@pytest.mark.parametrize("family", TARGETS)
def test_speculation_with_layers_offloaded(engine, tiny, family):
    target, draft = pair_of(tiny, family, intermediate_size=1024)
    llm = with_the_least_memory(engine, target, draft)
    result = assert_speculates(llm, target, draft, PROMPT, COUNT, dict(tree=[2, 1]), [2, 1])
    assert 1.3 < result.stats.tau < 3


def test_head_norms_and_biases(engine, tiny):
    folders = {
        "qwen3, heads wider than hidden": tiny("qwen3", **WIDE_HEADS),
        "qwen3, large heads and epsilon": tiny("qwen3", head_dim=128, rms_norm_eps=0.05),
        "qwen3, biases": tiny("qwen3", attention_bias=True),
        "qwen2": tiny("qwen2"),
        "qwen2, tied": tiny("qwen2", tie_word_embeddings=True),
        "mistral, heads wider than hidden": tiny("mistral", **WIDE_HEADS),
        "llama, attention's biases": tiny(attention_bias=True),
        "llama, the MLP's biases": tiny(mlp_bias=True),
    }
    assert_all_follow(engine, folders, context=9)


@pytest.mark.gpus(2)
def test_a_split_adds_each_bias_once(engine_on, tiny):
    folder, text = tiny(attention_bias=True, mlp_bias=True, **WIDE_HEADS), random_tokens(9)
    [model] = engine_on(2).models(folder, tensor_parallel=2)
    assert_allclose(logits_of(model, text), reference.logits(folder, text), atol=1e-3, rtol=0)


def test_which_layers_have_a_window(engine, tiny, configured):
    def qwen(family="qwen2", **keys):
        on = dict(use_sliding_window=True, sliding_window=4, layer_types=ABSENT)
        return configured(tiny(family, num_hidden_layers=3), **on | keys)

    folders = {
        "all": qwen(max_window_layers=0),
        "from the second": qwen(max_window_layers=1),
        "layer_types decides": qwen(max_window_layers=1, layer_types=[SLIDING, FULL, SLIDING]),
        "off": qwen(max_window_layers=0, use_sliding_window=False),
    }
    assert_all_differ(folders, context=9)
    folders |= {
        "off by default": qwen(max_window_layers=0, use_sliding_window=ABSENT),
        "from layer 28 by default": qwen(max_window_layers=ABSENT),
        "qwen3, the last": qwen("qwen3", max_window_layers=2),
        "qwen3, off": qwen("qwen3", max_window_layers=0, use_sliding_window=False),
        "mistral, off": tiny("mistral", sliding_window=None),
    }
    assert_all_follow(engine, folders, context=9)


def test_windows_within_a_tree_and_across_a_long_context(engine, tiny, configured):
    # Less than the tree's depth; about attention's stretch of 32; first reached inside the tree.
    sizes = 2, 5, 32, 33, 100, 134
    folders = {f"window {n}": configured(tiny("mistral"), sliding_window=n) for n in sizes}
    assert_all_differ(folders, context=140)
    assert_all_follow(engine, folders, context=130)


def test_a_batch_whose_texts_are_shorter_and_longer_than_the_window(engine, tiny):
    folder, tokens = tiny("mistral", sliding_window=40), random_tokens(len(FORK))
    texts = [random_tokens(length, seed=length) for length in (150, 3, 37)]
    [model] = engine.models(folder, slots=3)
    for slot, text in enumerate(texts):
        model.extend_chain(slot, text)
    found = model.extend([Extension(slot, tokens, FORK) for slot in range(3)], logits=True)
    for text, scores in zip(texts, found, strict=True):
        expected = reference.tree_logits(folder, text, tokens, FORK)
        assert_allclose(scores.logits, expected, atol=1e-3, rtol=0)


def test_linear_and_yarn_rope(engine, tiny, configured):
    source = tiny("qwen2", num_hidden_layers=1, max_position_embeddings=4096)
    yarn = dict(factor=4.0, original_max_position_embeddings=1024)

    def old(**scaling):
        return configured(source, rope_parameters=ABSENT, rope_theta=5e3, rope_scaling=scaling)

    def new(rope_type="yarn", **scaling):
        return configured(
            source, rope_parameters=dict(rope_type=rope_type, rope_theta=1e4) | scaling
        )

    folders = {
        "unscaled": source,
        "linear": new("linear", factor=4.0),
        "linear, old": old(type="linear", factor=4.0),
        "yarn": new(**yarn),
        "yarn, old": old(type="yarn", **yarn),
        "yarn, old with rope_type": old(rope_type="yarn", **yarn | dict(factor=2.0)),
        "yarn, no original length": new(factor=4.0),
        "beta_fast": new(**yarn, beta_fast=8.0),
        "beta_slow": new(**yarn, beta_slow=4.0),
        "truncate": new(**yarn, truncate=False),
        "attention_factor": new(**yarn, attention_factor=0.8),
        "mscale": new(**yarn, mscale=2.0, mscale_all_dim=0.5),
    }
    assert_all_differ(folders, context=40)
    folders["mscale alone is ignored"] = new(**yarn, mscale=2.0)
    assert_all_follow(engine, folders, context=40)


def test_keys_that_are_left_out_take_the_familys_defaults(engine, tiny, configured):
    keys = "num_key_value_heads rms_norm_eps rope_parameters hidden_act tie_word_embeddings"
    keys += " attention_bias mlp_bias layer_types sliding_window use_sliding_window"

    def bare(family, heads, kv_heads, *others, **settings):
        sizes = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, num_hidden_layers=1)
        absent = dict.fromkeys([*keys.split(), *others], ABSENT)
        return configured(tiny(family, **sizes, **settings), **absent)

    folders = {
        "llama": bare("llama", 2, 2, "head_dim"),
        "mistral": bare("mistral", 16, 8, head_dim=64),
        "qwen2": bare("qwen2", 64, 32, head_dim=64),
        "qwen3": bare("qwen3", 64, 32, "head_dim", head_dim=128),
    }
    assert_all_follow(engine, folders, context=3)


def test_mistrals_window_is_4096_unless_it_is_named(engine, tiny, configured):
    sizes = dict(hidden_size=64, num_attention_heads=1, num_hidden_layers=1)
    source = tiny("mistral", sliding_window=None, max_position_embeddings=4400, **sizes)
    folder = configured(source, sliding_window=ABSENT)
    text = [7] * 200 + random_tokens(4096)  # what falls out of the window pulls one way
    expected = reference.logits(folder, text)[-1:]
    assert np.abs(expected - reference.logits(source, text)[-1:]).max() > 0.05
    [model] = engine.models(folder, max_length=4400)
    model.extend_chain(0, text[:-1])
    # The angles of late positions magnify the last bit of a frequency.
    assert_allclose(logits_of(model, text[-1:]), expected, atol=5e-3, rtol=0)
