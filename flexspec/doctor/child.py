"""Calls a function in a child process, so that an abort or a hang is only a failed check."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

_START = "import sys; sys.path[:] = sys.argv[2:]; from flexspec.doctor import child; child.serve()"
_LINES_KEPT = 8


class ProbeError(Exception):
    def __init__(self, reason: str, output: bytes = b"") -> None:
        super().__init__(reason)
        # A progress bar rewrites its line after a carriage return.
        lines = (line.split("\r")[-1] for line in output.decode(errors="replace").split("\n"))
        self.last_lines: list[str] = [line for line in lines if line.strip()][-_LINES_KEPT:]


@dataclass(frozen=True)
class Prober:
    seconds: float

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Arguments and result travel as JSON."""
        request = [function.__module__, function.__name__, arguments, self.seconds]
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(request), *map(str, sys.path)],
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise ProbeError(f"cannot start a process: {error}") from None
        try:
            answer, output = process.communicate(timeout=self.seconds)
        except subprocess.TimeoutExpired as error:
            reason = f"no answer in {self.seconds:g} s (--timeout allows more)"
            raise ProbeError(reason, error.stderr or b"") from None
        finally:
            process.kill()
            # One that is stuck inside a driver cannot be killed.
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        return _result(process.returncode, answer, output)


def _result(status: int, answer: bytes, output: bytes) -> Any:
    if status < 0:
        raise ProbeError(f"the process died: {signal.strsignal(-status)}", output)
    try:
        reply = json.loads(answer.rpartition(b"\0")[2])
    except ValueError:
        reply = None
    if reply and "error" in reply:
        raise ProbeError(reply["error"])
    if status or not reply:
        raise ProbeError(f"the process ended with status {status}", output)
    return reply["result"]


def serve() -> None:
    module, name, arguments, seconds = json.loads(sys.argv[1])
    with suppress(ImportError):  # a core file of a CUDA process can fill a disk
        resource = import_module("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # In case doctor itself is killed.
    faulthandler.dump_traceback_later(seconds + 10, exit=True)
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            reply = {"result": getattr(import_module(module), name)(*arguments)}
        except Exception as error:
            reply = {"error": describe(error)}
        # A sitecustomize may have printed before it.
        answer.write("\0" + json.dumps(reply, default=str))


def describe(error: BaseException) -> str:
    """With its first cause, which transformers and numpy wrap in messages of their own."""
    first = error
    while first.__cause__:
        first = first.__cause__
    texts = [" ".join(f"{type(each).__name__}: {each}".split()) for each in (error, first)]
    if len(texts[0]) > 600:
        texts[0] = f"{texts[0][:200]} ... {texts[0][-400:]}"
    return texts[0] if str(first) in texts[0] or first is error else f"{texts[0]} ({texts[1]:.400})"
