from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import ModelError

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


class Tensors:
    """The tensors in a set of safetensors files, read where they lie."""

    def __init__(self, files: list[Path]) -> None:
        self._owners: dict[str, Any] = {}
        for file in files:
            try:
                opened = safe_open(file, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {file}: {error}. Download it again.") from error
            self._owners |= dict.fromkeys(opened.keys(), opened)

    def __contains__(self, name: str) -> bool:
        return name in self._owners

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Why `name` cannot serve as a floating-point tensor of this shape."""
        if name not in self:
            return f"tensor {name} is missing from the checkpoint"
        header = self._owners[name].get_slice(name)
        if (found := tuple(header.get_shape())) != shape:
            return f"tensor {name} has shape {found}, but config.json implies {shape}"
        if header.get_dtype() not in _FLOAT_TYPES:
            return f"tensor {name} has type {header.get_dtype()}, which needs dequantising"
        return None

    def read(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self._owners[name].get_tensor(name)
        return values
