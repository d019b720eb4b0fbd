"""Just enough of 64-bit little-endian ELF to write a tiny library, and to spot one cut short."""

import struct
from collections.abc import Mapping
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01\x01"
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SHARED_OBJECT, _GLOBAL_FUNCTION = 3, 0x12
_LOAD, _DYNAMIC, _GNU_STACK = 1, 2, 0x6474E551
_EXECUTE, _WRITE, _READ = 1, 2, 4
_HASH, _STRTAB, _SYMTAB, _STRSZ, _SYMENT = 4, 5, 6, 10, 11
_LARGEST_PAGE = 0x10000

MACHINES = {"x86_64": 62, "aarch64": 183}


def is_cut_short(file: Path) -> bool:
    """dlopen does not check this: it maps the missing part, and the process dies of SIGBUS."""
    with file.open("rb") as stream:
        header = stream.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            return _MAGIC.startswith(header[: len(_MAGIC)])
        fields = _HEADER.unpack(header)
        table_start, table_size = fields[5], fields[10] * _SEGMENT.size
        size = file.stat().st_size
        if table_start + table_size > size:
            return True
        stream.seek(table_start)
        segments = _SEGMENT.iter_unpack(stream.read(table_size))
    return any(
        kind == _LOAD and start + length > size for kind, _, start, _, _, length, *_ in segments
    )


def shared_library(machine: str, functions: Mapping[str, bytes]) -> bytes:
    """A library that exports each piece of machine code under its name, and imports nothing."""
    segment_count = 4
    image = bytearray(_HEADER.size + segment_count * _SEGMENT.size)

    def append(content: bytes) -> int:
        image.extend(bytes(-len(image) % 16))
        image.extend(content)
        return len(image) - len(content)

    names, symbols = b"\0", bytes(_SYMBOL.size)
    for name, code in functions.items():
        # Any section but 0 means "defined here".
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, 1, append(code), len(code))
        names += name.encode() + b"\0"
    count = len(functions)
    # One bucket, whose chain runs from the last symbol to the first.
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))
    tags = {
        _HASH: append(hashes),
        _SYMTAB: append(symbols),
        _SYMENT: _SYMBOL.size,
        _STRTAB: append(names),
        _STRSZ: len(names),
        0: 0,
    }
    dynamic = append(b"".join(struct.pack("<QQ", *tag) for tag in tags.items()))

    # glibc writes to the dynamic section, so that is mapped again, a page further on.
    length, address = len(image) - dynamic, _LARGEST_PAGE + dynamic
    writable = (_READ | _WRITE, dynamic, address, address, length, length)
    headers = [
        _HEADER.pack(
            *(_MAGIC, _SHARED_OBJECT, MACHINES[machine], 1, 0, _HEADER.size, 0, 0),
            *(_HEADER.size, _SEGMENT.size, segment_count, 0, 0, 0),
        ),
        _SEGMENT.pack(_LOAD, _READ | _EXECUTE, 0, 0, 0, dynamic, dynamic, _LARGEST_PAGE),
        _SEGMENT.pack(_LOAD, *writable, _LARGEST_PAGE),
        _SEGMENT.pack(_DYNAMIC, *writable, 8),
        _SEGMENT.pack(_GNU_STACK, _READ | _WRITE, 0, 0, 0, 0, 0, 16),
    ]
    start = b"".join(headers)
    return start + image[len(start) :]
