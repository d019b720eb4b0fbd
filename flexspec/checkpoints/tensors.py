"""A checkpoint's tensors under Hugging Face's names, read where they lie."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import ModelError

_FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_FP8 = "F8_E4M3"


def numpy_type(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", "float8_e4m3fn"):
        import ml_dtypes  # noqa: F401  (teaches NumPy the type, but takes a second to import)
    return np.dtype(name)


class Tensors(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def __iter__(self) -> Iterator[str]: ...

    @abstractmethod
    def read(self, name: str) -> NDArray[Any]:
        """In C order, and FP8 as bytes. It may be a read-only view of the file."""

    @abstractmethod
    def _shape_and_type(self, name: str) -> tuple[tuple[int, ...], str]: ...

    def type_of(self, name: str) -> str:
        return self._shape_and_type(name)[1]

    def types(self) -> set[str]:
        return set(map(self.type_of, self))

    def problem(self, name: str, shape: tuple[int, ...], is_fp8: bool = False) -> str | None:
        """Why `name` cannot serve as a floating-point tensor of this shape."""
        if name not in self:
            return f"tensor {name} is missing from the checkpoint"
        found, dtype = self._shape_and_type(name)
        if found != shape:
            return f"tensor {name} has shape {found}, but config.json implies {shape}"
        if is_fp8 and dtype != _FP8:
            return f"tensor {name} has type {dtype}, but config.json implies {_FP8}"
        if not is_fp8 and dtype not in _FLOAT_TYPES.values():
            return f"tensor {name} has type {dtype}, which needs dequantising"
        return None


class SafeTensors(Tensors):
    def __init__(self, files: list[Path]) -> None:
        self._owners: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                opened = safe_open(file, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file}: {error}. Download it again.") from error
            self._owners |= dict.fromkeys(opened.keys(), opened)
            self._files |= dict.fromkeys(opened.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._owners

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def read(self, name: str) -> NDArray[Any]:
        shape, dtype = self._shape_and_type(name)
        if dtype == _FP8:  # which safetensors cannot give to NumPy
            with self._files[name].open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                offset = file.tell() + header[name]["data_offsets"][0]
            return np.memmap(self._files[name], np.uint8, "r", offset, shape)
        numpy_type(dtype)  # safetensors asks NumPy for it by name
        values: NDArray[Any] = self._owners[name].get_tensor(name)
        return values

    def _shape_and_type(self, name: str) -> tuple[tuple[int, ...], str]:
        header = self._owners[name].get_slice(name)
        return tuple(header.get_shape()), _FLOAT_TYPES.get(header.get_dtype(), header.get_dtype())


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes are."""

    file: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    strides: tuple[int, ...] | None = None
    """In elements. None is C order."""

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class MappedTensors(Tensors):
    """Each is mapped while its array lives, so reading a model never holds all of it."""

    def __init__(self, stored: dict[str, Stored]) -> None:
        self.stored = stored

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.stored[name]
        if not tensor.span:
            return np.empty(tensor.shape, tensor.dtype)
        size = tensor.dtype.itemsize
        try:
            mapped = np.memmap(tensor.file, np.uint8, "r", tensor.offset, (tensor.span * size,))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {tensor.file}: {error}") from error
        strides = None if tensor.strides is None else [step * size for step in tensor.strides]
        values: NDArray[Any] = np.ndarray(tensor.shape, tensor.dtype, mapped, strides=strides)
        return np.require(values, requirements=["C", "A"])

    def _shape_and_type(self, name: str) -> tuple[tuple[int, ...], str]:
        return self.stored[name].shape, self.stored[name].dtype.name
