"""Loads the engine. Its NVIDIA libraries are opened by path first, so no variable needs setting."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..errors import BackendError
from . import itt
from .build_record import read_build_record

# Each group comes from one folder, in this order: cuBLAS must get its own cuBLASLt.
_GROUPS = (("cudart",), ("cublasLt", "cublas"))


def runtime_wheels(cuda_major: int) -> list[str]:
    """Ranges, so that torch's exact pins of the same wheels still resolve."""
    suffix = "-cu12" if cuda_major == 12 else ""
    return [
        f"nvidia-{name}{suffix}>={cuda_major},<{cuda_major + 1}"
        for name in ("cuda-runtime", "cublas")
    ]


def library_folders(cuda_major: int) -> Iterator[Path]:
    """NVIDIA's wheels, then conda, then a toolkit."""
    for entry in filter(None, sys.path):
        for package in (f"cu{cuda_major}", "cuda_runtime", "cublas"):
            yield Path(entry, "nvidia", package, "lib")
    roots = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    for root in filter(None, [*roots, "/usr/local/cuda"]):
        yield from (Path(root, "lib64"), Path(root, "lib"))


@functools.cache
def load_engine() -> ModuleType:
    record = read_build_record()
    if record is None:
        raise BackendError("this build of flexspec has no engine")
    itt.provide()
    for group in _GROUPS:
        _open([f"lib{name}.so.{record.cuda_major}" for name in group], record.cuda_major)
    try:
        return import_module("flexspec_native._engine")
    except ImportError as error:
        raise BackendError(f"the engine does not load: {error}. Reinstall flexspec.") from error


def _open(sonames: list[str], cuda_major: int) -> None:
    with contextlib.suppress(OSError):
        ctypes.CDLL(sonames[-1], os.RTLD_NOLOAD)
        return  # torch or the user has loaded a copy, and two would clash
    folders = [each for each in library_folders(cuda_major) if (each / sonames[-1]).is_file()]
    failures = []
    for prefix in [*(f"{folder}/" for folder in folders), ""]:  # last, the system's own search
        try:
            for soname in sonames:
                ctypes.CDLL(prefix + soname)
            return
        except OSError as error:
            failures.append(str(error))
    wheels = " ".join(f"'{wheel}'" for wheel in runtime_wheels(cuda_major))
    raise BackendError(
        f"cannot load {sonames[-1]} from NVIDIA's wheels, conda, a CUDA toolkit or the system "
        f"({'; '.join(failures)}). Add it with: pip install {wheels}"
    )
