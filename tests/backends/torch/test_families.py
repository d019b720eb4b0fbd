import json

import pytest
import torch

from flexspec import LLM, BackendError, ModelError, OptionError
from flexspec.backends.torch.loading import MODEL_TYPES
from flexspec.options import DEFAULT_TREE
from tests.support import reference
from tests.support.models import edited_copy
from tests.test_llm import PROMPT, assert_speculates


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_every_family_in_every_mode(tiny, family):
    # With a tied head, a random model only repeats its last token.
    target, draft = (tiny(family, noise=each, tie_word_embeddings=False) for each in (0, 0.04))
    llm = LLM(target, draft, backend="torch", dtype="float32")
    assert_speculates(llm, target, draft, PROMPT, 48, dict(mode="incr"), ())
    sequence = assert_speculates(llm, target, draft, PROMPT, 48, dict(gamma=4), (1, 1, 1, 1))
    tree = assert_speculates(llm, target, draft, PROMPT, 48, {}, DEFAULT_TREE)
    assert len(set(tree.token_ids)) > 10
    assert 2 < sequence.stats.tau < 47 / 10
    assert tree.stats.tau > 2
    wide = assert_speculates(llm, target, draft, PROMPT, 48, dict(tree=[3, 2, 2]), (3, 2, 2))
    assert wide.stats.side_branches > 0


def test_a_sliding_window_ends_the_context(tiny):
    target = tiny("mistral", sliding_window=20)
    result = LLM(target, target, backend="torch", dtype="float32").generate(PROMPT)
    assert result.token_ids == reference.greedy(target, PROMPT, 20 - len(PROMPT))
    with pytest.raises(OptionError, match="up to 20 tokens"):
        LLM(target, backend="torch", max_length=21)


def test_an_untested_family_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bloom"}))
    with pytest.raises(ModelError, match="model type 'bloom'"):
        LLM(tmp_path, backend="torch")


def test_pickled_weights(tiny, tmp_path):
    folder = edited_copy(tiny(), tmp_path / "pickled")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="cannot load the weights"):
        LLM(folder, backend="torch")
    torch.save(reference.network(tiny()).state_dict(), folder / "pytorch_model.bin")
    result = LLM(folder, backend="torch").generate(PROMPT, max_new_tokens=5)
    assert result.token_ids == reference.greedy(tiny(), PROMPT, 5)


def test_a_gpu_that_does_not_exist(tiny):
    with pytest.raises(BackendError, match="no device cuda:99"):
        LLM(tiny(), backend="torch", device="cuda:99")
