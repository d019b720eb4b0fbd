"""The release matrix. Everything else that names its entries reads this, or is tested against it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cuda:
    major: int


@dataclass(frozen=True)
class Matrix:
    machine: str
    archs: list[int]
    pythons: list[str]
    cuda: list[Cuda]


def _read() -> Matrix:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return Matrix(**table | {"cuda": [Cuda(**entry) for entry in table["cuda"]]})


MATRIX = _read()
