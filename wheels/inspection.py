"""What a wheel must be before it is published: all that its name promises, on any machine."""

import argparse
import email
import json
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from flexspec.system.build_record import RECORD_NAME, BuildRecord
from flexspec.system.loader import runtime_wheels

from . import binaries
from .engine import LIBRARY
from .errors import BuildError
from .names import WheelName

MAX_BYTES = 15_000_000
_SYSTEM_LIBRARY = re.compile(r"(lib(c|m|stdc\+\+|gcc_s|dl|rt|pthread)|ld-linux-x86-64)\.so\.\d+")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="check that wheels are fit to publish")
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    refusals = []
    for wheel in arguments.wheels:
        try:
            require_fit(wheel)
        except BuildError as error:
            refusals.append(str(error))
        else:
            print(f"{wheel}: fit to publish")
    if refusals:
        raise BuildError("\n".join(refusals))


def require_fit(wheel: Path) -> None:
    if found := problems(wheel):
        raise BuildError("\n  ".join([f"{wheel.name} is not fit to publish:", *found]))


def problems(wheel: Path) -> list[str]:
    name = WheelName.of(wheel)
    try:
        with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
            found = list(_content_problems(Path(scratch), name))
    except (OSError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        return [f"it cannot be read: {error}"]
    if (size := wheel.stat().st_size) > MAX_BYTES:
        found.append(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return found


def _content_problems(root: Path, name: WheelName) -> Iterator[str]:
    yield from _metadata_problems(root, name)
    libraries = sorted(root.rglob("*.so*"))
    native = root / "flexspec_native"
    ours = [native / LIBRARY, *native.glob("_engine.*.so")] if name.cuda_major else []
    for library in libraries:
        if library not in ours:
            yield f"it bundles {library.relative_to(root)}"
    if name.cuda_major is None:
        return
    if not name.platform.startswith("manylinux"):
        yield f"its platform is {name.platform}: run python -m wheels repair"
    if len(ours) != 2 or not (native / LIBRARY).is_file():
        yield "it lacks the engine or its binding"
        return
    yield from _record_problems(native / RECORD_NAME, name)
    yield from _engine_problems(native / LIBRARY, name)
    for library in ours:
        if paths := binaries.build_paths(library):
            yield f"{library.name} names {len(paths)} path(s) of its build, such as {min(paths)}"
        if newer := binaries.newer_instructions(library):
            yield f"{library.name} needs a newer processor for {', '.join(sorted(newer)[:5])}"
        wanted = {LIBRARY} if library.name != LIBRARY else _nvidia_libraries(name.cuda_major)
        needed = {n for n in binaries.dependencies(library) if not _SYSTEM_LIBRARY.fullmatch(n)}
        if needed != wanted:
            yield f"{library.name} links {sorted(needed)}, and should link {sorted(wanted)}"


def _nvidia_libraries(cuda_major: int) -> set[str]:
    return {f"libcudart.so.{cuda_major}", f"libcublas.so.{cuda_major}"}


def _metadata_problems(root: Path, name: WheelName) -> Iterator[str]:
    file = root / f"flexspec-{name.version}.dist-info" / "METADATA"
    if not file.is_file():
        yield f"it has no metadata for version {name.version}: was it renamed?"
        return
    listed = email.message_from_bytes(file.read_bytes()).get_all("Requires-Dist", [])
    always = {_terms(requirement) for requirement in listed if "extra ==" not in requirement}
    nvidia = {terms for terms in always if terms[0].startswith("nvidia")}
    wanted = set(map(_terms, runtime_wheels(name.cuda_major))) if name.cuda_major else set()
    if nvidia != wanted:
        yield f"it depends on {_shown(nvidia)}, and should on {_shown(wanted)}"
    if any(terms[0] == "torch" for terms in always) == bool(name.cuda_major):
        yield "it should depend on torch if, and only if, it has no engine"


def _terms(requirement: str) -> tuple[str, ...]:
    """The name, then the bounds, whose order a build may change."""
    package, *bounds = re.findall(r"[<>=!~]*[\w.-]+", requirement)
    return package, *sorted(bounds)


def _shown(requirements: set[tuple[str, ...]]) -> str:
    return ", ".join(sorted(map(" ".join, requirements))) or "nothing of NVIDIA's"


def _record_problems(file: Path, name: WheelName) -> Iterator[str]:
    try:
        record = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        yield "its build record is missing or damaged"
        return
    if missing := [field.name for field in fields(BuildRecord) if not record.get(field.name)]:
        yield f"its build record has no {', '.join(missing)}"
    elif record["archs"] != sorted(name.archs):
        yield f"its build record has the archs {record['archs']}"
    elif not str(record["cuda_version"]).startswith(f"{name.cuda_major}."):
        yield f"its build record has CUDA {record['cuda_version']}"


def _engine_problems(library: Path, name: WheelName) -> Iterator[str]:
    fat_binaries = binaries.cubin_archs(library) or [set()]
    if wrong := [archs for archs in fat_binaries if archs != name.archs]:
        yield f"it has cubins for {sorted(wrong[0])}, and its tag says {sorted(name.archs)}"
