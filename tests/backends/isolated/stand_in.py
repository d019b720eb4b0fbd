"""A backend that loads at once and misbehaves on request, and a view of the child processes."""

import ctypes
import os
import sys
import threading
import time
import warnings

import numpy as np
import psutil

from flexspec import ModelError
from flexspec.backends import Loaded
from flexspec.backends.seam import Model, Scores
from flexspec.errors import warn_once

# Tokens that a pass acts on. After any token, the next is the one above it.
ABORT, STALL, LOOKUP, WORDY, LOCKED, CROWDED, IMMOVABLE = range(200, 270, 10)
# Values of max_length that a load acts on.
LOAD_ABORTS, LOAD_FAILS, LOAD_STALLS, LOAD_TALKS = range(101, 105)


class WordyError(Exception):
    def __init__(self, count):
        super().__init__(f"{count} things went wrong")


class Counter(Model):
    memory_errors = (MemoryError,)
    pays_for_each_leaf = True

    def __init__(self, name):
        super().__init__(name, 320, 256, slots=4)
        self._cells = {slot: [] for slot in range(4)}

    def _forward(self, works, top_k, logits):
        for work in works:
            held = [*work.state.text, *work.state.tokens[: work.resident]]
            assert self._cells[work.slot] == held, "a compaction was lost or repeated"
            _act_on(work.tokens[0], len(works))
        for work in works:
            self._cells[work.slot] += work.tokens.tolist()
        ids = [work.tokens[work.rows, None] + 1 for work in works]
        return [Scores(each, np.zeros(each.shape, np.float32)) for each in ids]

    def _compact(self, slot, committed, path):
        cells = self._cells[slot]
        self._cells[slot] = cells[:committed] + [cells[committed + node] for node in path]
        if IMMOVABLE in self._cells[slot]:
            raise RuntimeError("cannot move")


def _act_on(token, batch):
    if token == ABORT:
        os.write(2, b"".join(b"line %d\n" % number for number in range(30_000)))
        os.abort()
    if token == STALL:
        os.write(2, b"stalling\n")
        ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held
    if token == LOOKUP:
        raise KeyError("lost")
    if token == WORDY:
        raise WordyError(3)
    if token == LOCKED:
        raise RuntimeError("does not pickle", threading.Lock())
    if token == CROWDED and batch > 1:
        raise MemoryError


def load(requested, job):
    if job.max_length == LOAD_ABORTS:
        _act_on(ABORT, 1)
    if job.max_length == LOAD_STALLS:
        _act_on(STALL, 1)
    if job.max_length == LOAD_FAILS:
        raise ModelError("no good")
    if job.max_length == LOAD_TALKS:
        print("from Python ✓")
        os.write(1, b"from native code\n")
        warnings.warn("from warnings", stacklevel=1)
        warn_once("from flexspec")
    siblings = len(children(psutil.Process().parent())) - 1
    models = [Counter(checkpoint.name) for checkpoint in job.checkpoints]
    return Loaded(models, 256, 4, backend=f"beside {siblings}")


def children(parent=None):
    """Those that run a backend, and any that has not been reaped."""
    return [
        child
        for child in (parent or psutil.Process()).children()
        if child.status() == psutil.STATUS_ZOMBIE or "bootstrap.py" in " ".join(child.cmdline())
    ]


def wait_until_dead(pid):
    """An orphan is not ours to reap."""
    for _ in range(6000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    psutil.Process(pid).kill()
    sys.exit(f"process {pid} was left behind")
