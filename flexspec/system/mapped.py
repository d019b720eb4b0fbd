"""The shared libraries that this process has loaded."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path


def loaded_library(name: str) -> ctypes.CDLL | None:
    """The library with this soname or path, if it is loaded already."""
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def loaded_paths() -> list[str]:
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        rows = [line.split(maxsplit=5) for line in lines]
        return list(dict.fromkeys(row[5] for row in rows if row[5:] and "x" in row[1]))
    return []


def path_of(library: ctypes.CDLL) -> Path:
    class LinkMap(ctypes.Structure):
        _fields_ = (("base", ctypes.c_void_p), ("name", ctypes.c_char_p))

    link_map, request = ctypes.POINTER(LinkMap)(), 2  # RTLD_DI_LINKMAP
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), request, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map.contents.name))
