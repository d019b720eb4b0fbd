"""Applies patches to files in memory. A hunk may have moved, but its text must match exactly."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .cache import read_tree, write_tree

# Upstream repeats whole blocks between functions, so a match further away is likely another one.
_MOST_LINES_MOVED = 100


def apply_patches(
    files: dict[str, bytes], patch_files: list[Path]
) -> tuple[dict[str, bytes], list[str]]:
    """The patched files, and a line for each file that a patch could not change."""
    with tempfile.TemporaryDirectory() as scratch:
        write_tree(Path(scratch), files)
        problems = [
            f"{patch.name} does not apply{problem}"
            for patch in patch_files
            for problem in _apply(patch, Path(scratch))
        ]
        return read_tree(Path(scratch)), problems


def _apply(patch: Path, root: Path) -> Iterator[str]:
    import patch_ng

    parsed = patch_ng.fromstring(patch.read_bytes())
    if not parsed:
        yield ": it is not a unified diff in UTF-8"
        return
    for change in list(parsed.items):
        name = parsed.decode_clean(change.source, "a/")
        problem = None if name == "/dev/null" else _locate(change.hunks, root / name)
        parsed.items = [change]
        if problem or not parsed.apply(root=str(root)):
            yield f" to {name}: {problem or 'its hunks overlap or are damaged'}"


def _locate(hunks: list[Any], file: Path) -> str | None:
    """Points the hunks at where their text is now, which patch-ng does not search for."""
    if not file.is_file():
        return "there is no such file"
    lines = [line.rstrip(b"\r") for line in file.read_bytes().split(b"\n")]
    lost, shift = [], 0
    for hunk in hunks:
        old = [line[1:].rstrip(b"\r\n") for line in hunk.text if line[:1] in b" -"]
        expected = hunk.startsrc - 1 + shift
        starts = [expected]
        if lines[expected : expected + len(old)] != old:
            near = range(max(0, expected - _MOST_LINES_MOVED), expected + _MOST_LINES_MOVED + 1)
            starts = [i for i in near if lines[i : i + len(old)] == old]
        if len(starts) == 1:
            shift = starts[0] + 1 - hunk.startsrc
            hunk.startsrc += shift
        else:
            lost.append(
                f"the hunk at line {hunk.startsrc} matches in {len(starts)} places"
                if starts
                else f"the text at line {hunk.startsrc} has changed or moved far"
            )
    return "; ".join(lost) or None
