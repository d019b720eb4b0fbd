"""Samples are saved as they finish, and finished files are kept."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from flexspec import backends
from flexspec.bench import machine
from flexspec.bench.worker import Worker

from ..support.models import edited_copy
from .support import finish, outputs, read_until, results, start

JOURNAL = Path("flexspec-bench.json.partial")
FEW = "--methods", "sequence,tree"


@pytest.fixture
def interrupt(bench, monkeypatch):
    """Ctrl-C comes after five samples."""

    def run(*arguments):
        ask, asked = Worker.ask, []

        def ask_six(self, request):
            asked.append(request)
            if len(asked) > 6:
                raise KeyboardInterrupt
            return ask(self, request)

        with monkeypatch.context() as patch:
            patch.setattr(Worker, "ask", ask_six)
            outcome = bench(*FEW, *arguments)
        assert outcome.status == 130
        return outcome

    return run


@pytest.fixture
def defaults(monkeypatch):
    """What a load picks where it is left the choice. torch stands in for the engine."""
    picks = dict(backend="flexflow", kernels="tuned", dtype="float16", max_length=200)
    load = backends.load

    def stand_in(requested, job):
        given = vars(job) | {"backend": requested}
        chosen = picks | {name: given[name] for name in picks if given[name] not in (None, "auto")}
        if chosen["backend"] == "torch":
            chosen["kernels"] = None
        return replace(load("torch", replace(job, dtype="float32")), **chosen)

    monkeypatch.setattr(backends, "load", stand_in)
    return picks


@pytest.mark.parametrize(("name", "value"), [("kernels", "upstream"), ("dtype", "bfloat16")])
def test_another_default_does_not_resume_a_run(bench, interrupt, defaults, name, value):
    interrupt("--backend", "auto")
    began, defaults[name] = defaults[name], value
    status, _, err = bench(*FEW, "--backend", "auto")
    assert status == 2
    assert f"began with the {name} {began}, and a worker now has {value}" in err


@pytest.mark.parametrize(
    ("began", "now", "shown"),
    [
        (
            dict(kernels="upstream"),
            dict(kernels="tuned", dtype="bfloat16", max_length=256),
            "flexflow, upstream kernels, float16, on",
        ),
        (dict(backend="torch"), dict(backend="flexflow"), "torch, float16, on"),
    ],
)
def test_a_journal_without_the_option_kernels_resumes_as_it_began(
    bench, interrupt, defaults, began, now, shown
):
    defaults |= began
    interrupt("--backend", "auto")
    header, enrolled, *rest = map(json.loads, JOURNAL.read_text().splitlines())
    del header["settings"]["loading"]["kernels"]
    if kernels := enrolled["worker"].pop("kernels", None):
        enrolled["worker"]["versions"]["engine"] = {"kernels": kernels}
    JOURNAL.write_text("".join(f"{json.dumps(line)}\n" for line in (header, enrolled, *rest)))
    defaults |= now
    status, out, err = bench(*FEW, "--backend", "auto")
    assert (status, "which has 5 of" in err) == (0, True)
    assert [line for line in out.splitlines() if ", on " in line][-1].startswith(shown)


def test_a_journal_that_names_no_degrees_resumes_at_degree_1_only(bench, interrupt):
    interrupt()
    header, rest = JOURNAL.read_text().split("\n", 1)
    older = json.loads(header)
    del older["settings"]["loading"]["tensor_parallel"]
    del older["settings"]["loading"]["pipeline_parallel"]
    JOURNAL.write_text(f"{json.dumps(older)}\n{rest}")
    status, _, err = bench(*FEW, "--pipeline-parallel", 2, "--output", "flexspec-bench.json")
    assert (status, "differs in pipeline_parallel:" in err) == (2, True)
    status, _, err = bench(*FEW)
    assert (status, "which has 5 of" in err) == (0, True)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_results(command, chatty, ending):
    flags = "--model", chatty[0], "--draft", chatty[1], "--backend", "torch"
    flags += "--prompts", "prompts.jsonl", "--max-new-tokens", 6, "--temperature", "0,1"
    flags += "--repeats", 2, "--warm-up", 0
    process = start(*flags)
    read_until(process, "[  9/112]")
    process.send_signal(ending)
    err = finish(process).err
    assert ("The same command resumes the run" in err) == (ending == signal.SIGTERM)
    entries = map(json.loads, JOURNAL.read_text().split("\n")[1:-1])
    saved = [sample for entry in entries for sample in entry.get("samples", ())]
    assert 9 <= len(saved) < 112

    status, _, err = command(*flags)
    assert status == 0
    assert f"which has {len(saved)} of 112 samples" in err
    assert err.count("/112]") == 112 - len(saved)
    assert all(sample in results()["samples"] for sample in saved)
    assert command(*flags, "--output", "whole.json").status == 0
    assert outputs(results()) == outputs(results("whole.json"))
    assert not JOURNAL.exists()


def test_a_line_that_was_cut_short_is_redone(interrupt, bench):
    assert "5 of 12 samples are saved in flexspec-bench.json.partial" in interrupt().err
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-40])
    interrupt()
    assert "which has 9 of 12" in bench(*FEW).err
    bench(*FEW, "-o", "whole.json")
    assert outputs(results()) == outputs(results("whole.json"))


def test_an_unfinished_run_can_be_shown(interrupt, command):
    interrupt()
    assert f"try {JOURNAL}" in command("report", "flexspec-bench.json").err
    assert "unfinished: it has 5 of 12 samples" in command("report", JOURNAL).out


def test_half_a_round_from_other_hardware_is_redone(interrupt, bench, monkeypatch):
    interrupt()
    monkeypatch.setattr(machine, "hardware", lambda loaded: machine.Hardware("Another CPU", 1, 1))
    assert "on Another CPU" in bench(*FEW).out
    assert [sample["worker"] for sample in results()["samples"]] == [0] * 3 + [1] * 9


def test_other_settings_do_not_resume_a_run(interrupt, bench):
    interrupt("-o", "a.json")
    kept = Path("a.json.partial").read_bytes()
    other = "--max-new-tokens", 3, "--max-samples", 2
    status, _, err = bench(*FEW, "-o", "a.json", "--overwrite", *other)
    assert status == 2
    assert "differs in prompts, max_new_tokens" in err
    assert Path("a.json.partial").read_bytes() == kept


def test_a_retrained_model_does_not_resume_a_run(interrupt, bench, chatty, tmp_path):
    model = edited_copy(chatty[0], tmp_path / "model")
    interrupt("--model", model)
    (model / "model.safetensors").write_bytes((chatty[1] / "model.safetensors").read_bytes())
    status, _, err = bench(*FEW, "--model", model)
    assert status == 2
    assert "this run began with the weights" in err
    assert JOURNAL.exists()


def test_with_no_name_given_nothing_is_replaced(interrupt, bench, caplog):
    interrupt()
    for _ in range(2):
        bench("--methods", "target", "--rows", 2)
    assert "json.partial is of an unfinished run that differs in variants" in caplog.text
    assert "resuming" in bench(*FEW).err
    names = ["flexspec-bench.json", "flexspec-bench-2.json", "flexspec-bench-3.json"]
    assert [len(results(name)["samples"]) for name in names] == [12, 1, 1]


@pytest.mark.parametrize("name", ["runs/a.json", "runs/a-tau.png"])
def test_a_finished_file_is_replaced_only_when_asked(bench, interrupt, name):
    Path("runs").mkdir()
    Path(name).write_text("precious")
    status, _, err = bench(*FEW, "-o", "runs/a.json")
    assert status == 2
    assert f"{name} exists" in err
    interrupt("-o", "runs/a.json", "--overwrite")
    assert Path(name).read_text() == "precious"
    assert "resuming" in bench(*FEW, "-o", "runs/a.json", "--overwrite").err
    assert len(results("runs/a.json")["samples"]) == 12


def test_a_pipe_is_never_replaced(bench):
    os.mkfifo("pipe")
    assert "pipe is not an ordinary file" in bench("-o", "pipe", "--overwrite").err
    assert Path("pipe").is_fifo()


def test_two_runs_cannot_share_a_file(bench, monkeypatch):
    ask, seconds = Worker.ask, []

    def start_another(self, request):
        if not seconds:
            seconds.append(bench(*FEW, "-o", "a.json"))
        return ask(self, request)

    monkeypatch.setattr(Worker, "ask", start_another)
    assert bench(*FEW, "-o", "a.json").status == 0
    assert "another run is writing a.json.partial" in seconds[0].err
