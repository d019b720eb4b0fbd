"""The size of Legion's pools. They are fixed at start, and running out of one aborts."""

from dataclasses import dataclass
from functools import cache

from ...system.memory import MIB, whole_mib
from ..seam import MAX_TREE_NODES
from .shape import Shape

ROWS_PER_PASS = 128
# FlexFlow's workspace and batch metadata, and alignment.
_FIXED_BYTES = 16 * MIB


@dataclass(frozen=True)
class Layout:
    """All that decides how much memory the engine takes. Every model has the same slots."""

    shapes: tuple[Shape, ...]
    """The target, then its drafters."""
    dtype: str
    max_length: int
    slots: int = 1
    offloaded_layers: int = 0
    """Of the target. Their matrices stay in host memory, and visit the card one at a time."""

    @property
    def cells(self) -> int:
        return self.max_length + MAX_TREE_NODES

    @property
    def offloaded_bytes(self) -> int:
        return self.offloaded_layers * sum(_matrix_sizes(self.shapes[0])) * self._item_bytes

    @property
    def staging_mib(self) -> int:
        largest = max(_matrix_sizes(self.shapes[0])) if self.offloaded_layers else 0
        return whole_mib(largest * self._item_bytes)

    @property
    def pool_mib(self) -> int:
        models = sum(map(self._model_bytes, self.shapes))
        return whole_mib(_FIXED_BYTES + models - self.offloaded_bytes) + self.staging_mib

    @property
    def _item_bytes(self) -> int:
        return 2 if self.dtype == "float16" else 4

    def _model_bytes(self, shape: Shape) -> int:
        hidden, width, item_bytes = shape.hidden, shape.attention_width, self._item_bytes
        kv_cache = shape.layers * 2 * self.slots * self.cells * width
        # Each layer owns copies of QKV and of the attention's output, a buffer for each norm, and
        # rotary scratch in complex64. OPT takes a little less.
        layer_scratch = (4 * width + 2 * hidden + 8) * item_bytes + 8 * width
        # Layers take turns with the activations.
        activations = (7 * hidden + 4 * width + 3 * shape.intermediate + shape.vocab) * item_bytes
        scratch = ROWS_PER_PASS * (shape.layers * layer_scratch + activations)
        return (_weight_count(shape) + kv_cache) * item_bytes + scratch


@cache
def _weight_count(shape: Shape) -> int:
    return sum(parameter.size for parameter in shape.parameters())


def _matrix_sizes(shape: Shape) -> list[int]:
    return [parameter.size for parameter in shape.layer_parameters("") if parameter.is_matrix]
