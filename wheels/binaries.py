"""What a shared library holds: GPU code, processor instructions, paths and dependencies."""

import re
import struct
import subprocess
from pathlib import Path

from .errors import BuildError

_FATBIN_START = re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16))  # magic, version, header size
_FATBIN = struct.Struct("<8xQ")  # the size of its entries
_ENTRY = struct.Struct("<H2xIQ12xI")  # kind, header size, payload size, arch
_CUBIN = 2
# SSE3 to 4.2, AVX and BMI. tzcnt is left out: it is also the baseline's `rep bsf`.
_BEYOND_BASELINE = re.compile(
    r"v\w+|popcnt|lzcnt|movbe|crc32\w?|andn|bextr|bls(i|r|msk)|bzhi|mulx|pdep|pext|(shl|shr|sar|ror)x"
    r"|p(shufb|alignr|test|blend\w+|abs\w|mulld|mov[sz]x\w+|(extr|insr)[bdq]|cmp(eq|gt)q)"
    r"|p(min|max)(sb|sd|uw|ud)|(round|blendv?|hadd|hsub|addsub)[sp][sd]|insertps|movddup|lddqu"
)
_SOURCE_PATH = re.compile(
    rb"(?<![\w./+-])/[\w.+-]+/[ -~]*?\.(?:cc|cpp|cuh|cu|c|hpp|h|inl)(?![\w.])"
)


def cubin_archs(library: Path) -> list[set[int]]:
    """For each fat binary. Reading the headers ourselves spares inspection a CUDA toolkit."""
    content, found = library.read_bytes(), []
    for match in re.finditer(_FATBIN_START, content):
        position = match.start() + _FATBIN.size
        end, archs = position + _FATBIN.unpack_from(content, match.start())[0], set()
        while position < end:
            kind, header_size, payload_size, arch = _ENTRY.unpack_from(content, position)
            if kind == _CUBIN:
                archs.add(arch)
            position += max(header_size, _ENTRY.size) + payload_size
        found.append(archs)
    return found


def newer_instructions(library: Path) -> set[str]:
    """Those that some x86-64 processor lacks."""
    listing = _binutils("objdump", "--disassemble", "--no-show-raw-insn", library)
    return set(filter(_BEYOND_BASELINE.fullmatch, set(re.findall(r":\t(\w+)", listing))))


def dependencies(library: Path) -> set[str]:
    return set(re.findall(r"\(NEEDED\).*\[(.+)\]", _binutils("readelf", "--dynamic", library)))


def search_path(library: Path) -> list[str]:
    entries = re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", _binutils("readelf", "--dynamic", library))
    return [folder for entry in entries for folder in entry.split(":") if folder]


def is_relative(folder: str) -> bool:
    return folder.startswith("$ORIGIN")


def build_paths(library: Path) -> set[str]:
    """Absolute names of source files, and search paths that do not start at the library."""
    sources = {path.decode() for path in _SOURCE_PATH.findall(library.read_bytes())}
    return sources | {folder for folder in search_path(library) if not is_relative(folder)}


def _binutils(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is missing: install binutils.") from None
    if done.returncode:
        raise BuildError(f"{command[0]} fails: {done.stderr.strip()}")
    return done.stdout
