"""The release matrix. Everything else that names its entries reads this, or is tested against it.

`python -m wheels.matrix` prints it as a GitHub workflow's matrix.
"""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cuda:
    major: int
    minor: int
    image: str
    """The container in which cibuildwheel builds."""


@dataclass(frozen=True)
class Matrix:
    machine: str
    archs: list[int]
    pythons: list[str]
    cuda: list[Cuda]

    @property
    def engines(self) -> dict[str, tuple[Cuda, int]]:
        """The CUDA and the arch of each variant but +cpu, by label."""
        return {
            f"cu{cuda.major}.sm{arch}": (cuda, arch) for cuda in self.cuda for arch in self.archs
        }

    @property
    def python_tags(self) -> list[str]:
        return ["cp" + python.replace(".", "") for python in self.pythons]


def _read() -> Matrix:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    table["cuda"] = [Cuda(**entry) for entry in table["cuda"]]
    return Matrix(**table)


MATRIX = _read()

if __name__ == "__main__":
    print(json.dumps({"label": list(MATRIX.engines)}))
