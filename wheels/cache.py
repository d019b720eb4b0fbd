"""The per-user build cache. It stays valid when a build is killed or two run at once."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("FLEXSPEC_BUILD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flexspec", "build")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def publishing(destination: Path) -> Iterator[Path]:
    """A folder to fill, which then appears at `destination` whole or not at all."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".partial-") as scratch:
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
