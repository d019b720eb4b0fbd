"""What a call costs, in passes and rows, and what one slot or call can do to another."""

import gc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from flexspec.backends.seam import Extension
from tests.support import reference
from tests.support.child import open_models
from tests.support.models import edited_copy
from tests.support.reference import random_tokens

from .exactness import assert_exact
from .tiny_families import of_type, save_tiny

TEXT = random_tokens(200)


def shapes_into(layer):
    """Fills with the [sequences, rows] of each call."""
    shapes = []
    layer.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2])))
    return shapes


def passes_of(model):
    return shapes_into(model.network.module.get_input_embeddings())


def assert_plain(folder, scores, text):
    expected = reference.logits(folder, text)[-len(scores.logits) :]
    assert_allclose(scores.logits, expected, atol=1e-3, rtol=0)


def test_slots_share_a_pass_but_a_long_prompt_pads_none(tiny):
    [model] = open_models("torch", tiny(), slots=4)
    passes = passes_of(model)
    texts = [TEXT[:3], TEXT, TEXT[5:6], TEXT[7:12]]
    found = model.extend([Extension(*each) for each in enumerate(texts)], logits=True)
    assert sorted(passes) == [(1, 200), (3, 5)]
    for scores, text in zip(found, texts, strict=True):
        assert_plain(tiny(), scores, text)


def test_a_long_context_pads_few_short_ones(tiny):
    [model] = open_models("torch", tiny(max_position_embeddings=2048), slots=8)
    model.extend_chain(3, random_tokens(2000))
    passes = passes_of(model)
    model.extend([Extension(slot, [1]) for slot in range(8)])
    assert sorted(passes) == [(1, 1), (7, 1)]


def test_the_head_sees_only_the_rows_asked_for(tiny):
    [model] = open_models("torch", tiny(), slots=3)
    rows = shapes_into(model.network.module.lm_head)
    prompts = [Extension(slot, TEXT[:end], rows=[end - 1]) for slot, end in enumerate((20, 25, 30))]
    model.extend(prompts)
    nothing = model.extend([Extension(slot, [1, 2], rows=[]) for slot in range(3)], top_k=2)
    assert rows == [(3, 1), (3, 0)]
    assert [scores.ids.shape for scores in nothing] == [(0, 2)] * 3


def test_a_nan_stays_in_its_slot_and_leaves_with_its_cells(tiny, tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][0] = torch.nan

    [model] = open_models("torch", edited_copy(tiny(), tmp_path / "nan", poison), slots=2)
    model.extend_chain(0, [4, 5])
    poisoned, clean = model.extend([Extension(0, [0] * 9), Extension(1, [6, 7])], logits=True)
    assert np.isnan(poisoned.logits).all()
    assert_plain(tiny(), clean, [6, 7])
    model.keep(0, [])
    short, _ = model.extend([Extension(0, [8]), Extension(1, [9] * 9)], logits=True)
    assert_plain(tiny(), short, [4, 5, 8])


def test_cells_survive_growth_and_are_freed_on_release(tiny):
    [model] = open_models("torch", tiny(), slots=2)
    for start in range(0, len(TEXT), 20):
        chunks = [Extension(0, TEXT[start : start + 20]), Extension(1, [1] * 10)]
        scores, _ = model.extend(chunks, logits=True)
    assert_plain(tiny(), scores, TEXT)
    cells = weakref.ref(model._cells[0])
    model.release(0)
    gc.collect()
    assert cells() is None


@pytest.mark.parametrize("model_type", ["llama", "bloom", of_type("qwen3_5_text")])
def test_an_interrupted_pass_leaves_nothing_behind(tmp_path, model_type):
    [model] = open_models("torch", save_tiny(tmp_path, model_type), slots=3)
    model.extend_chain(0, TEXT[:9])

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.network.module.lm_head.register_forward_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model.extend([Extension(0, [1, 2]), Extension(1, [3])])
    model.release(0)
    model.release(1)
    assert_exact(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "after_a_rejection"), [("bloom", [1]), of_type("qwen3_5_text", [2, 1])]
)
def test_a_path_model_does_not_read_the_prompt_again(tmp_path, model_type, after_a_rejection):
    [model] = open_models("torch", save_tiny(tmp_path, model_type))
    passes = passes_of(model)
    model.extend_chain(0, TEXT[:30])
    model.extend_chain(0, [1])
    model.extend([Extension(0, [2, 3, 4])])
    model.keep(0, [0, 1])
    model.extend_chain(0, [5])
    assert [rows for _, rows in passes] == [30, 1, 3, *after_a_rejection]
