"""Upstream's bugs that the contract tests do not meet. Each patch names its test.

The tuned kernels take the tests that could catch them in the same mistake.
"""

import re

import numpy as np
import pytest

from flexspec.backends.flexflow.support import UPSTREAM_MAX_LENGTH as MAX_LENGTH
from flexspec.backends.seam import MAX_TREE_NODES, SlotState
from tests.backends.test_contract import assert_close, logits_of
from tests.support import reference
from tests.support.models import edited_copy
from tests.support.process import CHECKOUT
from tests.support.reference import random_tokens
from wheels.source import patches

UPSTREAM = {"FLEXSPEC_KERNELS": "upstream"}


@pytest.mark.parametrize("patch", patches(), ids=lambda patch: patch.stem)
def test_each_patch_names_a_test_that_exists(patch):
    file, name = re.search(r"^Test: (\S+)::(\w+)$", patch.read_text(), re.MULTILINE).groups()
    assert f"def {name}(" in (CHECKOUT / file).read_text()


def test_a_row_whose_scores_are_far_below_the_previous_rows(either_engine, tiny, tmp_path):
    def sharpen(weights):
        weights["model.layers.0.self_attn.q_proj.weight"] *= 12

    folder, tokens = edited_copy(tiny(), tmp_path / "sharp", tensors=sharpen), random_tokens(32)
    [model] = either_engine.models(folder)
    assert_close(logits_of(model, tokens), reference.logits(folder, tokens))


def test_every_pass_sees_its_own_batch(either_engine, tiny):
    folder, tokens = tiny(), random_tokens(250)
    [model] = either_engine.models(folder)
    found = []
    for token in tokens:
        found.append(logits_of(model, [token]))
        model.keep(0, [0])
    assert_close(np.concatenate(found), reference.logits(folder, tokens))


def test_one_models_ids_never_index_anothers_embedding(either_engine, tiny):
    many_ids = tiny(vocab_size=200_000, hidden_size=64, num_attention_heads=1, num_hidden_layers=1)
    few_ids = tiny(hidden_size=1152, head_dim=64, initializer_range=0.03)
    first, second = either_engine.models(many_ids, few_ids)
    first.extend_chain(0, [199_999] * 4)
    assert_close(logits_of(second, [5]), reference.logits(few_ids, [5]))


def assert_as_exact_as_transformers_in_float16(engine, folder):
    tokens = random_tokens(8)
    [model] = engine.models(folder, dtype="float16")
    exact = reference.logits(folder, tokens)
    error_of_transformers = np.abs(reference.logits(folder, tokens, "float16") - exact).mean()
    assert np.abs(logits_of(model, tokens) - exact).mean() < 2 * error_of_transformers


def test_float16_products_are_summed_in_float32(either_engine, tiny):
    folder = tiny(intermediate_size=8192, initializer_range=0.05, saved_as="float16")
    assert_as_exact_as_transformers_in_float16(either_engine, folder)


def test_a_layer_norm_keeps_its_mean_in_float32(either_engine, tiny, tmp_path):
    def leave_an_offset_embedding(weights):
        for name, tensor in weights.items():
            if re.search(r"embed_positions|out_proj|fc2", name):
                tensor.zero_()
        weights["model.decoder.embed_tokens.weight"].mul_(10).add_(40)

    source = tiny("opt", saved_as="float16", tie_word_embeddings=False)
    folder = edited_copy(source, tmp_path / "offset", tensors=leave_an_offset_embedding)
    assert_as_exact_as_transformers_in_float16(either_engine, folder)


def test_the_pool_holds_no_unused_score_buffers(upstream, tiny):
    folder = tiny(num_attention_heads=16, head_dim=64, max_position_embeddings=4096)
    [model] = upstream.models(folder)
    assert_close(logits_of(model, [1, 2]), reference.logits(folder, [1, 2]))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_longest_context_fits_in_shared_memory(upstream, tiny, dtype):
    folder = tiny(num_attention_heads=1, num_hidden_layers=1, max_position_embeddings=MAX_LENGTH)
    [model] = upstream.models(folder, dtype=dtype, max_length=MAX_LENGTH)
    # Filling the cache would take an hour, so pretend. The emulated card's memory starts as zeros.
    nodes = MAX_TREE_NODES - 2
    text, zeros = np.zeros(MAX_LENGTH - 1, np.int32), np.zeros(nodes, np.int32)
    full = SlotState(text, tokens=zeros, parents=np.full(nodes, -1, np.int32), depths=zeros)
    upstream.process.call((0, "__setattr__"), "_slots", [full])
    first, second = logits_of(model, [1, 1], [-1, -1])
    assert np.isfinite(first).all()
    assert_close(first, second)


@pytest.mark.gpus(2)
def test_shards_sum_their_products_and_add_a_bias_once(engine_on, splittable):
    folder, tokens = splittable("opt", num_hidden_layers=1, vocab_size=323), random_tokens(5)
    [model] = engine_on(2, UPSTREAM).models(folder, tensor_parallel=2)
    assert_close(logits_of(model, tokens), reference.logits(folder, tokens))


@pytest.mark.gpus(8)
def test_a_full_pass_stays_within_a_shards_buffers(engine_on, splittable):
    # With up to four cards the overrun ends in scratch. With more it reaches the keys behind that,
    # which the second of these passes reads.
    folder, tokens = splittable(num_hidden_layers=1, num_attention_heads=8), random_tokens(130)
    [model] = engine_on(8, UPSTREAM).models(folder, tensor_parallel=8)
    assert_close(logits_of(model, tokens), reference.logits(folder, tokens))
