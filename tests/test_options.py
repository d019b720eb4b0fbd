import pytest

import flexspec
from flexspec import OptionError
from flexspec.options import DecodeOptions, LoadOptions, parse


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_tokens=5), "unknown option 'max_tokens'; did you mean 'max_new_tokens'"),
        (dict(zzz=1), "unknown option 'zzz'; the options are model, draft"),
        (dict(model=None), "model is required"),
        (dict(model=""), "model must be one"),
        (dict(draft=["a", "b"]), "draft must be one"),
        (dict(backend="cuda"), "backend must be one of auto, flexflow, torch"),
        (dict(dtype="int8"), "dtype must be one of"),
        (dict(device="gpu"), "device must be"),
        (dict(max_length=1), "max_length takes whole numbers from 2"),
        (dict(mode="beam"), "mode must be one of"),
        (dict(mode="tree"), "needs a drafter"),
        (dict(gamma=3), "needs a drafter"),
        (dict(max_new_tokens=-1), "max_new_tokens takes whole numbers from 0 up, not -1"),
        (dict(max_new_tokens=2.0), "not 2.0"),
        (dict(max_new_tokens=True), "not True"),
        (dict(temperature=0.7), "temperature must be 0"),
        (dict(ignore_eos="no"), "ignore_eos must be True or False"),
        (dict(stop_token_ids=2), "stop_token_ids must be a list"),
        (dict(gamma=0), "gamma takes whole numbers from 1"),
        (dict(gamma=512), "limit is 511"),
        (dict(tree=[]), "at least one width"),
        (dict(tree="1,2"), "tree must be a list"),
        (dict(tree=[1, 0]), "tree takes whole numbers from 1"),
        (dict(tree=[8, 8, 8]), "584 drafts a step"),
        (dict(mode="incr", tree=[2]), "tree belongs to mode 'tree', but the mode is 'incr'"),
        (dict(gamma=2, tree=[2]), "tree belongs to mode 'tree'"),
    ],
)
def test_bad_options_are_refused_before_any_model_is_opened(options, message):
    with pytest.raises(OptionError, match=message):
        flexspec.generate("text", **{"model": "./never-opened", **options})


def test_an_option_in_the_wrong_place_says_where_it_goes():
    with pytest.raises(OptionError, match=r"mode is an option of generate"):
        flexspec.LLM("./never-opened", mode="tree")
    with pytest.raises(OptionError, match=r"dtype is an option of LLM"):
        parse(DecodeOptions, {"dtype": "float16"})


@pytest.mark.parametrize("spelling", ["float16", "fp16", "half", "torch.float16"])
def test_dtype_spellings(spelling):
    assert LoadOptions("model", dtype=spelling).dtype == "float16"


def test_the_default_tree_is_the_papers():
    assert DecodeOptions().speculation(has_drafter=True) == ("tree", (1, 1, 3, 1, 1, 1, 1, 1))
