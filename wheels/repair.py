"""Gives a wheel the manylinux tag that its symbols allow. NVIDIA's libraries stay outside."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import binaries
from .errors import BuildError
from .inspection import require_fit
from .names import WheelName

_DEPENDENCIES = ("libcudart.so.*", "libcublas.so.*", "libcublasLt.so.*")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("repair", help="run auditwheel on a wheel, and inspect the result")
    parser.add_argument("wheel", type=Path, metavar="WHEEL")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="for the result")
    parser.set_defaults(run=lambda arguments: print(repair(arguments.wheel, arguments.folder)))


def repair(wheel: Path, folder: Path) -> Path:
    """Only a wheel that passes inspection reaches `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        if WheelName.of(wheel).cuda_major:
            _run_auditwheel(wheel, scratch)
        else:
            shutil.copy(wheel, scratch)
        [repaired] = Path(scratch).glob("*.whl")
        require_fit(repaired)
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(repaired, folder))


def auditwheel() -> list[str]:
    # The manylinux images have it as a program, in an environment of its own.
    command = [sys.executable, "-m", "auditwheel"] if find_spec("auditwheel") else ["auditwheel"]
    if not (shutil.which(command[0]) and shutil.which("patchelf", path=_program_path())):
        raise BuildError("auditwheel or patchelf is missing: pip install auditwheel patchelf")
    return command


def _program_path() -> str:
    """With this environment's programs, even if it is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def _run_auditwheel(wheel: Path, folder: str) -> None:
    excluded = [f"--exclude={name}" for name in _DEPENDENCIES]
    with tempfile.TemporaryDirectory() as scratch:
        cleaned = _without_absolute_search_paths(wheel, Path(scratch))
        _run(*auditwheel(), "repair", *excluded, "--wheel-dir", folder, cleaned)


def _without_absolute_search_paths(wheel: Path, scratch: Path) -> Path:
    """conda's compilers add their own folder. auditwheel would keep it, but renews the hashes."""
    cleaned, library = scratch / wheel.name, scratch / "library.so"
    try:
        with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(cleaned, "w") as copy:
            for member in source.infolist():
                content = source.read(member)
                if member.filename.endswith(".so"):
                    library.write_bytes(content)
                    _keep_relative_search_paths(library)
                    content = library.read_bytes()
                copy.writestr(member, content, zipfile.ZIP_STORED)
    except zipfile.BadZipFile as error:
        raise BuildError(f"{wheel} is damaged ({error}): build it again.") from None
    return cleaned


def _keep_relative_search_paths(library: Path) -> None:
    folders = binaries.search_path(library)
    kept = list(filter(binaries.is_relative, folders))
    if kept != folders:
        # Setting a path blanks the old one's text, which removing it would leave in the file.
        _run("patchelf", "--set-rpath", ":".join(kept) or "$ORIGIN", library)


def _run(*command: str | Path) -> None:
    environment = os.environ | {"PATH": _program_path()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"the wheel cannot be repaired:\n{done.stderr.strip()}")
