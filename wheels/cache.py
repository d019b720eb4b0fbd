"""The per-user build cache. It stays valid when a build is killed or two run at once."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .paths import typed_in

_KEY = re.compile(r"[0-9a-f]{16}")
_PARTIAL = ".partial-"
_DAY = 24 * 3600


def cache_root() -> Path:
    if chosen := os.environ.get("FLEXSPEC_BUILD_CACHE"):
        return typed_in() / Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flexspec", "build")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def publishing(destination: Path) -> Iterator[Path]:
    """A folder to fill, which then appears at `destination` whole or not at all."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=_PARTIAL) as scratch:
        folder = Path(scratch, "content")
        folder.mkdir()
        yield folder
        try:
            folder.rename(destination)
        except OSError:
            if not destination.is_dir():  # otherwise another build got there first
                raise


@contextlib.contextmanager
def locked(folder: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """Yields the lock's descriptor. A child that inherits it holds the lock if we are killed."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):  # It is not built yet, or the cache is read-only.
        os.utime(entry)


def prune(folder: Path, keep: int) -> None:
    """Removes all but the `keep` entries used last, and what killed builds left.

    Whatever was used within a day stays, because a running build may need it.
    """
    used = {}
    for entry in folder.glob("*"):
        with contextlib.suppress(OSError):  # Another build may be pruning too.
            used[entry] = entry.stat().st_mtime
    entries = [entry for entry in used if _KEY.fullmatch(entry.name)]
    surplus = sorted(entries, key=used.__getitem__, reverse=True)[keep:]
    for entry in surplus + [entry for entry in used if entry.name.startswith(_PARTIAL)]:
        with contextlib.suppress(OSError):
            if entry.stat().st_mtime < time.time() - _DAY:
                # Moved first, so that no build finds half of it.
                with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as scratch:
                    entry.rename(Path(scratch, "content"))


def read_tree(folder: Path) -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def write_tree(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly `files`. Unchanged ones keep their times, so Ninja skips them."""
    present = read_tree(folder)
    for name in present.keys() - files.keys():
        (folder / name).unlink()
    for name, content in files.items():
        if present.get(name) != content:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
