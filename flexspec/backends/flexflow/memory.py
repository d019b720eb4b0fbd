"""The size of Legion's GPU pool. It is fixed at start, and running out of it aborts."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import BackendError
from .llama import Shape

MIB = 2**20
# FlexFlow's workspace and batch metadata, and alignment.
_FIXED_BYTES = 16 * MIB
# What cuBLAS and the loaded kernels allocate beside the pool.
_OUTSIDE_BYTES = 384 * MIB


@dataclass(frozen=True)
class Limits:
    """Shared by every model in the engine."""

    slots: int
    cells: int
    rows: int


def _model_bytes(shape: Shape, limits: Limits, item_bytes: int) -> int:
    hidden, width, inner = shape.hidden, shape.attention_width, shape.intermediate
    layer_weights = hidden * (4 * width + 3 * inner + 2)
    weights = shape.layers * layer_weights + hidden * (2 * shape.vocab + 1)
    cache = shape.layers * 2 * limits.slots * limits.cells * width
    # Each layer owns copies of QKV and of the attention's output, a buffer for each norm, and
    # rotary scratch in complex64.
    layer_scratch = (4 * width + 2 * hidden + 8) * item_bytes + 8 * width
    # Layers take turns with the activations.
    activations = (7 * hidden + 4 * width + 3 * inner + shape.vocab) * item_bytes
    return (weights + cache) * item_bytes + limits.rows * (
        shape.layers * layer_scratch + activations
    )


def plan_pool_mib(shapes: Sequence[Shape], limits: Limits, dtype: str, free_bytes: int) -> int:
    item_bytes = 2 if dtype == "float16" else 4
    pool = _FIXED_BYTES + sum(_model_bytes(shape, limits, item_bytes) for shape in shapes)
    pool_mib = -(-pool // MIB)
    needed = pool_mib * MIB + _OUTSIDE_BYTES
    if needed > free_bytes:
        remedies = ["lower max_length", "free the GPU of other work"]
        remedies += ["use dtype 'float16'"] if item_bytes == 4 else []
        remedies += ["drop the drafter"] if len(shapes) > 1 else []
        raise BackendError(
            f"not enough GPU memory: {needed // MIB} MiB needed, {free_bytes // MIB} MiB free. "
            f"You can {', '.join(remedies)}, or choose a smaller model."
        )
    return pool_mib
