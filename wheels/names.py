"""What a wheel's file name says."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .errors import BuildError

_PATTERN = re.compile(
    r"flexspec-(?P<version>[\w.!]+\+(?P<label>cpu|cu(?P<cuda>\d+)(?:\.sm\d+)+))"
    r"-(?:\d\w*-)?[\w.]+-[\w.]+-(?P<platform>[\w.]+)\.whl",
    re.ASCII,
)


@dataclass(frozen=True)
class WheelName:
    version: str
    """With the label."""
    label: str
    cuda_major: int | None
    platform: str

    @classmethod
    def of(cls, wheel: Path) -> Self:
        match = _PATTERN.fullmatch(wheel.name)
        if not match:
            raise BuildError(
                f"{wheel} is not named as a variant of flexspec, such as 0.1.0+cu13.sm89. Wheels "
                "that are built from an sdist have no label: build in a checkout."
            )
        cuda = int(match["cuda"]) if match["cuda"] else None
        return cls(match["version"], match["label"], cuda, match["platform"])

    @property
    def archs(self) -> set[int]:
        return {int(arch) for arch in re.findall(r"sm(\d+)", self.label)}
