"""pip's --config-settings, checked."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError
from .paths import as_typed

ConfigSettings = Mapping[str, str | list[str]] | None

NAMES = ("cuda_arch", "cuda", "flexflow_source", "jobs")
# scikit-build-core's own settings pass through, and it checks them.
_PASSED_ON = (
    "build-dir",
    "build.",
    "cmake.",
    "editable.",
    "logging.",
    "ninja.",
    "sdist.",
    "wheel.",
)


@dataclass(frozen=True)
class Settings:
    cuda_arch: str | None
    cuda: int | None
    flexflow_source: Path | None
    jobs: int | None
    passed_on: dict[str, str | list[str]]


def parse_settings(given: ConfigSettings) -> Settings:
    ours: dict[str, str] = {}
    passed_on = {}
    for name, value in (given or {}).items():
        if "FF_CUDA_ARCH" in f"{name}{value}":
            raise BuildError("give the arch as in --config-settings=cuda_arch=89, not to CMake.")
        if name.startswith(_PASSED_ON):
            passed_on[name] = value
        elif name not in NAMES:
            close = difflib.get_close_matches(name.lower(), NAMES, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise BuildError(f"unknown setting {name!r}. {hint}The settings: {', '.join(NAMES)}.")
        elif isinstance(value, str):
            ours[name] = value.strip()
        elif name == "cuda_arch" or len(set(value)) == 1:
            ours[name] = ",".join(dict.fromkeys(value))
        else:
            raise BuildError(f"{name} is given more than once; keep one.")

    cuda, jobs, source = ours.get("cuda"), ours.get("jobs"), ours.get("flexflow_source")
    if cuda not in (None, "12", "13"):
        raise BuildError(f"cuda must be 12 or 13, not {cuda!r}.")
    if jobs is not None and not (jobs.isdecimal() and int(jobs) > 0):
        raise BuildError(f"jobs must be a positive whole number, not {jobs!r}.")
    return Settings(
        cuda_arch=ours.get("cuda_arch", os.environ.get("FF_CUDA_ARCH") or None),
        cuda=int(cuda) if cuda else None,
        flexflow_source=None if source is None else as_typed(source),
        jobs=int(jobs) if jobs else None,
        passed_on=passed_on,
    )
