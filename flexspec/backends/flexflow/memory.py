"""The size of Legion's GPU pool. It is fixed at start, and running out of it aborts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import BackendError, OutOfMemoryError
from .llama import Shape

MIB = 2**20
# FlexFlow's workspace and batch metadata, and alignment.
_FIXED_BYTES = 16 * MIB
# What cuBLAS and the loaded kernels allocate beside the pool.
_OUTSIDE_BYTES = 384 * MIB
_MAX_SLOTS = 64
# Of the memory that one slot leaves free, the share that further slots may take unasked.
_SPARE_SHARE = 0.25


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


def _pool_bytes(shapes: Sequence[Shape], limits: Limits, dtype: str) -> int:
    item_bytes = 2 if dtype == "float16" else 4
    return _FIXED_BYTES + sum(_model_bytes(shape, limits, item_bytes) for shape in shapes)


def most_slots(shapes: Sequence[Shape], cells: int) -> int:
    """The kernels index a layer's KV cache with 32 bits."""
    slots = (2**31 - 1) // (cells * max(shape.attention_width for shape in shapes))
    if not slots:
        raise BackendError("a layer's KV cache must stay under 2^31 elements: lower max_length")
    return min(slots, _MAX_SLOTS)


def spare_slots(shapes: Sequence[Shape], limits: Limits, dtype: str, free_bytes: int) -> int:
    """How many slots can be added to `limits` while leaving room for others on the card."""
    pool = _pool_bytes(shapes, limits, dtype)
    slot = _pool_bytes(shapes, replace(limits, slots=limits.slots + 1), dtype) - pool
    return max(0, int(_SPARE_SHARE * (free_bytes - _OUTSIDE_BYTES - pool) / slot))


def plan_pool_mib(shapes: Sequence[Shape], limits: Limits, dtype: str, free_bytes: int) -> int:
    pool_mib = -(-_pool_bytes(shapes, limits, dtype) // MIB)
    needed = pool_mib * MIB + _OUTSIDE_BYTES
    if needed > free_bytes:
        remedies = [f"lower max_batch (now {limits.slots})"] if limits.slots > 1 else []
        remedies += ["lower max_length", "free the GPU of other work"]
        remedies += ["use dtype 'float16'"] if dtype != "float16" else []
        remedies += ["drop a drafter"] if len(shapes) > 1 else []
        raise OutOfMemoryError(
            f"not enough GPU memory: {needed // MIB} MiB needed, {free_bytes // MIB} MiB free. "
            f"You can {', '.join(remedies)}, or choose a smaller model."
        )
    return pool_mib
