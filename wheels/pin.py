"""Moves the FlexFlow pin, once the patches and the listed parts fit the new release."""

import argparse
import dataclasses
import re
import shutil
import tempfile
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Any

from . import source
from .cache import publishing
from .errors import BuildError
from .patching import apply_patches

_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z\d.]+)?")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("pin", help="move the FlexFlow pin", description=__doc__)
    parser.add_argument(
        "release", help="a version on your package index, or the path of its .tar.gz"
    )
    writing = parser.add_mutually_exclusive_group()
    writing.add_argument("--check", action="store_true", help="only report")
    writing.add_argument(
        "--force", action="store_true", help="move the pin even if something does not fit"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive = _obtain(options.release, Path(scratch))
        files = source.unpack(archive, [*source.read_pin().unpack, "PKG-INFO"])
        pin = dataclasses.replace(
            source.read_pin(), version=_version(archive, files), sha256=source.sha256(archive)
        )
        print(f"FlexFlow {pin.version}, sha256 {pin.sha256}")
        problems = [
            f"{part} is listed under unpack in {source.PIN_FILE.name}, but is not in the archive"
            for part in pin.unpack
            if not any(source.is_within(name, [part]) for name in files)
        ]
        problems += apply_patches(files, source.patches())[1]
        print("\n".join(problems) or "Every patch applies, and every listed part exists.")
        if not options.check and (options.force or not problems):
            _move(pin, archive)
            print(f"Pinned in {source.PIN_FILE}. Next, build and test: tests/run")
        elif problems:
            raise BuildError(
                "the pin is unchanged. Mend what is named above and run this again, or add --force "
                "to move the pin first. A patch can also fail because an earlier one did."
            )


def _obtain(release: str, scratch: Path) -> Path:
    if (archive := Path(release).expanduser()).is_file():
        return archive
    version = release.removeprefix("v")
    if not _VERSION.fullmatch(version):
        raise BuildError(f"{release!r} is neither a file nor a version.")
    archive = scratch / f"flexflow-{version}.tar.gz"
    source.download(version, archive, "give the path of the archive")
    return archive


def _version(archive: Path, files: dict[str, bytes]) -> str:
    stated = BytesHeaderParser().parsebytes(files.get("PKG-INFO", b""))["Version"]
    version = str(stated or archive.name.removesuffix(".tar.gz").rpartition("-")[2]).strip()
    if not _VERSION.fullmatch(version):
        raise BuildError(
            f"cannot tell the version of {archive}. Give a source distribution, or name the file "
            "flexflow-VERSION.tar.gz."
        )
    return version


def _move(pin: source.Pin, archive: Path) -> None:
    import tomlkit

    document = tomlkit.parse(source.PIN_FILE.read_text("utf-8-sig"))
    document["version"], document["sha256"] = pin.version, pin.sha256
    # The next build then finds it, even if no index has it.
    with publishing(pin.cached.parent) as folder:
        shutil.copy(archive, folder / pin.file_name)
    source.PIN_FILE.write_text(tomlkit.dumps(document), "utf-8")
