"""Relative paths as the user meant them. An installer runs the build in the source's folder."""

import os
from pathlib import Path


def typed_in() -> Path:
    """The shell's folder, which installers leave in PWD."""
    return Path(os.environ.get("PWD", "")).absolute()


def as_typed(text: str) -> Path:
    """From the shell's folder; failing that, from the source's."""
    path = Path(os.path.expanduser(text))
    typed = typed_in() / path
    return path.absolute() if os.path.exists(path) and not os.path.exists(typed) else typed
