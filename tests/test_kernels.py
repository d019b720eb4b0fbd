"""The option `kernels`, and what says which ran."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest

from flexspec import LLM, BackendError, backends
from flexspec.cli import main

from .support import reference
from .test_llm import PROMPT

COMMANDS = [
    "generate Hi --model {}",
    "chat --model {}",
    "bench --model {} --methods target --max-samples 1 --warm-up 0",
    "incr_decoding -llm-model {} -prompt test.json",
    "spec_infer -llm-model {} -ssm-model ngram -prompt test.json",
]


@pytest.fixture
def requests(monkeypatch):
    """The backend and the kernels that each load asks for. torch stands in for the engine."""
    seen, load = [], backends.load

    def stand_in(requested, job):
        seen.append((requested, job.kernels))
        return replace(load("torch", job), backend="flexflow", kernels=job.kernels)

    monkeypatch.setattr(backends, "load", stand_in)
    return seen


def test_only_named_kernels_demand_the_engine(requests, tiny, monkeypatch):
    monkeypatch.setenv("FLEXSPEC_KERNELS", "upstream")
    for kernels in (None, "auto", "tuned"):
        LLM(tiny(), kernels=kernels)
    assert requests == [("auto", None), ("auto", "auto"), ("flexflow", "tuned")]


def test_named_kernels_never_fall_back_to_torch(tiny):
    with pytest.raises(BackendError, match="cannot run"):
        LLM(tiny("phi"), kernels="tuned")


def test_torch_has_no_kernels_whatever_the_variable_says(tiny, monkeypatch, capsys):
    monkeypatch.setenv("FLEXSPEC_KERNELS", "upstream")
    llm = LLM(tiny(), device="cpu", kernels="auto", dtype="bf16")
    assert (llm.backend, llm.kernels, llm.dtype) == ("torch", None, "bfloat16")
    main(f"generate Hi --model {tiny()} --device cpu --max-new-tokens 2 --json".split())
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["kernels"] is None
    assert "kernels" not in stderr.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_every_command_takes_and_names_them(
    requests, chatty, tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    monkeypatch.setattr("flexspec.cli.bench.measure.draw", lambda runs, paths: None)
    Path("test.json").write_text('["Hi"]')
    assert main(f"{command.format(chatty[0])} --kernels upstream --max-new-tokens 2".split()) == 0
    assert requests == [("flexflow", "upstream")]
    assert ", upstream kernels" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("variable", "options", "ran"),
    [
        ("", {}, "tuned"),
        ("upstream", {}, "upstream"),
        ("upstream", dict(kernels="auto"), "tuned"),
        ("tuned", dict(kernels="upstream", isolate=True), "upstream"),
    ],
)
def test_the_option_overrides_the_variable(
    engine_environment, start_process, tiny, variable, options, ran
):
    process = start_process(engine_environment | {"FLEXSPEC_KERNELS": variable})
    [llm] = process.make(LLM, tiny(), dtype="float32", **options)
    result = llm.generate(PROMPT, max_new_tokens=3)
    assert (result.backend, result.kernels) == ("flexflow", ran)
    assert result.token_ids == reference.greedy(tiny(), PROMPT, 3)
    assert process.call(getattr, llm, "kernels") == ran
