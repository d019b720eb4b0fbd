"""The stages' own logic, with stand-ins for what they start."""

from argparse import Namespace

import pytest

from benchmarks.trials import PAIRS

from . import __main__ as check

CLEAN = {
    "memcheck": "========= ERROR SUMMARY: 0 errors",
    "racecheck": "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
}
BAD_WRITE = "========= Invalid __global__ write of size 4\n========= ERROR SUMMARY: 10 errors"
RACE = "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"
REFUSAL = "========= Error: Device not supported. Please\n========= ERROR SUMMARY: 1 error"


def save_sanitizer(folder, **reports):
    """Like the real one, it runs the command, reports, and exits with the command's status."""
    cases = "".join(f"{tool}) echo '{text}';; " for tool, text in (CLEAN | reports).items())
    program = folder / "compute-sanitizer"
    program.write_text(
        '#!/bin/sh\ntool=$2\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\n'
        f'"$@"; status=$?\ncase $tool in {cases}esac\nexit $status\n'
    )
    program.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (tmp_path / "bin").mkdir()
    return tmp_path / "bin"


@pytest.mark.parametrize(
    ("reports", "status", "outcome"),
    [
        pytest.param({}, 0, "done", id="clean"),
        pytest.param(dict(memcheck=BAD_WRITE), 0, "FAILED", id="bad-write"),
        pytest.param(dict(racecheck=RACE), 0, "FAILED", id="race"),
        pytest.param(dict(racecheck=""), 0, "FAILED", id="no-summary"),
        pytest.param({}, 1, "FAILED", id="failed-workload"),
    ],
)
def test_sanitize_needs_two_clean_reports(toolkit, monkeypatch, capsys, reports, status, outcome):
    save_sanitizer(toolkit, **reports)
    workload = f"import os, sys; print('in', os.listdir(sys.argv[1])); sys.exit({status})"
    monkeypatch.setattr(check, "WORKLOAD", workload)
    assert check.succeeds("sanitize", None) == (outcome == "done")
    shown = "".join(f"in []\n{report}\n" for report in (CLEAN | reports).values())
    assert capsys.readouterr().out.startswith(f"{shown}== sanitize: {outcome}")


def test_sanitize_says_why_it_is_skipped(toolkit, monkeypatch, capsys):
    monkeypatch.setattr(check, "WORKLOAD", "exit(1)")
    assert check.succeeds("sanitize", None)
    assert f"nor in {toolkit}\n== sanitize: skipped" in capsys.readouterr().out
    save_sanitizer(toolkit, memcheck=REFUSAL)
    assert check.succeeds("sanitize", None)
    assert "Device not supported\n== sanitize: skipped" in capsys.readouterr().out


def test_a_failed_table_stops_no_other(monkeypatch):
    shapes = []

    def python(*arguments):
        shapes.append(arguments[-1])
        if len(shapes) == 1:
            raise check.StageError

    monkeypatch.setattr(check, "python", python)
    assert not check.succeeds("time", Namespace(shapes=["qwen3-8b", "7b"]))
    assert shapes == ["qwen3-8b", "7b"]


def test_every_shape_can_be_chosen():
    assert [*check.SHAPES, *check.SMALL_SHAPES] == list(PAIRS)
