"""CUDA does not survive a fork, not even for a query."""

import contextlib
import ctypes
import os
import sys

_driver_came_with_fork = False


def inherits_cuda() -> bool:
    """Whether this process is a fork of one that had opened the GPU driver."""
    # torch knows of forks from before this module was imported.
    torch_says_so = getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", bool)
    return _driver_came_with_fork or bool(torch_says_so())


def _note_fork() -> None:
    global _driver_came_with_fork
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        _driver_came_with_fork = True


os.register_at_fork(after_in_child=_note_fork)
