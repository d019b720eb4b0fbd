"""The cure for `undefined symbol: iJIT_NotifyEvent`.

conda's torch expects Intel's JIT-profiling functions from MKL, which dropped them in 2024.1. With
no profiler attached they only return 0, so we assemble a library that does that. It needs no
compiler, and so serves the +cpu variant too.

`python -m flexspec.system.itt` saves that library and prints its path, for LD_PRELOAD.
"""

import ctypes
import functools
import os
import platform
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from .elf import MACHINES, shared_library
from .mapped import loaded_library, loaded_paths

SYMBOLS = ("iJIT_NotifyEvent", "iJIT_IsProfilingActive", "iJIT_GetNewMethodID")
# VTune sets this in what it profiles. A provider that loads after ours would be masked.
PROFILER_VARIABLE = "INTEL_JIT_PROFILER64"


@functools.cache
def provide() -> None:
    """Put the symbols in the global scope. Call it before importing torch or transformers."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return
    everything = ctypes.CDLL(None)
    missing = [symbol for symbol in SYMBOLS if not hasattr(everything, symbol)]
    if not missing:
        return
    # A provider that was loaded privately gets the calls, and its other symbols stay private.
    libraries = [library for path in loaded_paths() if (library := loaded_library(path))]
    targets = {symbol: _address(symbol, libraries) for symbol in missing}
    if os.environ.get(PROFILER_VARIABLE):
        targets = {symbol: address for symbol, address in targets.items() if address}
    _load_globally(assemble(platform.machine(), targets))


def assemble(machine: str, targets: dict[str, int | None]) -> bytes:
    """Each function jumps to its target, or returns 0 if it has none."""
    return shared_library(machine, {name: _code(machine, to) for name, to in targets.items()})


def _code(machine: str, target: int | None) -> bytes:
    if machine == "x86_64":
        # xor eax, eax; ret. Or: jmp [rip], followed by the address.
        return b"\x31\xc0\xc3" if target is None else struct.pack("<HIQ", 0x25FF, 0, target)
    if target is None:
        return struct.pack("<II", 0x52800000, 0xD65F03C0)  # mov w0, 0; ret
    return struct.pack("<IIQ", 0x58000050, 0xD61F0200, target)  # ldr x16, [pc, 8]; br x16


def _address(symbol: str, libraries: list[ctypes.CDLL]) -> int | None:
    functions = (getattr(library, symbol) for library in libraries if hasattr(library, symbol))
    return next((ctypes.cast(function, ctypes.c_void_p).value for function in functions), None)


def _load_globally(image: bytes) -> None:
    """Most processes never need the symbols, so a failure here is left for torch to report."""
    # Memory comes first, as the temporary folder may be full, or mounted noexec.
    with suppress(OSError, AttributeError):  # conda's Python may lack memfd_create
        # Never closed: the linker knows the library by this path, so it must not be reused.
        descriptor = os.memfd_create("flexspec-itt")
        os.write(descriptor, image)
        ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_GLOBAL)
        return
    with suppress(OSError), tempfile.NamedTemporaryFile(prefix="flexspec-itt-") as file:
        file.write(image)
        file.flush()
        ctypes.CDLL(file.name, os.RTLD_GLOBAL)


def _save() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    file = root.absolute() / "flexspec" / f"libitt-{platform.machine()}.so"
    file.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, because running processes may have the old file mapped.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        new = Path(scratch, file.name)
        new.write_bytes(assemble(platform.machine(), dict.fromkeys(SYMBOLS)))
        return new.replace(file)


if __name__ == "__main__":
    try:
        print(_save())
    except OSError as error:
        sys.exit(f"flexspec: error: {error}. Set XDG_CACHE_HOME to a folder that you can write.")
