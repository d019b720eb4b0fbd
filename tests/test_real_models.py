"""Published models, through the command that pip installed into an environment without torch."""

import json
import re

import pytest
from transformers import AutoTokenizer

from flexspec import LLM
from flexspec.options import DEFAULT_TREE

from .support import reference
from .support.process import CHECKOUT, succeed
from .test_llm import assert_speculates

pytestmark = pytest.mark.network

PROMPT = "Three tips for staying healthy are: "
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = 40
MODES = {"incr": (), "sequence": (1, 1, 1, 1), "tree": DEFAULT_TREE}

SCRIPT = """
import dataclasses, importlib.util, json, sys, flexspec
assert importlib.util.find_spec("torch") is None
prompt, options, modes = json.loads(sys.argv[1])
results = [flexspec.generate(prompt, mode=mode, **options) for mode in modes]
print(json.dumps([flexspec.__file__, *map(dataclasses.asdict, results)]))
"""


@pytest.fixture
def on_engine(installed, engine_environment, tmp_path):
    def generate(modes, dtype):
        options = dict(model=TARGET, draft=DRAFT, dtype=dtype, max_new_tokens=COUNT, max_length=128)
        done = succeed(
            installed.python,
            "-c",
            SCRIPT,
            json.dumps([PROMPT, options, modes]),
            cwd=tmp_path,
            env=engine_environment,
        )
        origin, *results = json.loads(done.stdout)
        assert not origin.startswith(str(CHECKOUT / "flexspec"))
        assert len(re.findall(rf"Loading {TARGET}:.*\| 0/", done.stderr)) == 1
        return results

    return generate


def test_smollm2_on_the_engine(on_engine):
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    prompt = tokenizer(PROMPT).input_ids
    text = reference.greedy(TARGET, prompt, COUNT)
    results = dict(zip(MODES, on_engine(list(MODES), "float32"), strict=True))
    for mode, result in results.items():
        assert (result["backend"], result["prompt_token_ids"]) == ("flexflow", prompt)
        assert (result["token_ids"], result["text"]) == (text, tokenizer.decode(text))
        counts, _ = reference.speculation(DRAFT, prompt, text, MODES[mode])
        assert result["stats"]["tokens_per_step"] == counts
    assert min(results[mode]["stats"]["tau"] for mode in ("sequence", "tree")) > 2
    assert results["tree"]["stats"]["side_branches"] > 0


def test_smollm2_in_float16_differs_only_at_near_ties(on_engine):
    [result] = on_engine(["tree"], "float16")
    assert reference.shortfalls(TARGET, result["prompt_token_ids"], result["token_ids"]).max() < 0.1
    assert result["stats"]["tau"] > 2


@pytest.mark.parametrize(
    ("target", "draft", "prompt"),
    [
        (TARGET, DRAFT, PROMPT),
        # After PROMPT, GPT-2 repeats one sentence, and no drafter needs a side branch for that.
        ("openai-community/gpt2", "distilbert/distilgpt2", "The printing press changed Europe by"),
    ],
    ids=["smollm2", "gpt2"],
)
def test_on_torch(target, draft, prompt):
    tokenizer = AutoTokenizer.from_pretrained(target)
    llm = LLM(target, draft, backend="torch", dtype="float32")
    results = {
        mode: assert_speculates(llm, target, draft, prompt, COUNT, dict(mode=mode), widths)
        for mode, widths in MODES.items()
    }
    assert results["incr"].prompt_token_ids == tokenizer(prompt).input_ids
    assert results["incr"].text == tokenizer.decode(results["incr"].token_ids)
    assert min(results[mode].stats.tau for mode in ("sequence", "tree")) > 2
    assert results["tree"].stats.side_branches > 0
