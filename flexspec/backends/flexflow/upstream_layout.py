"""The allocations of FlexFlow's operators."""

from dataclasses import replace

from ...errors import BackendError
from ...system.memory import MIB
from .layout import MAX_SLOTS, Layout
from .shape import Shape
from .split import Shard


class UpstreamLayout(Layout):
    """Legion's pool is fixed at the start, and running out of it aborts."""

    # FlexFlow's workspace and batch metadata, and alignment.
    FIXED_BYTES = 16 * MIB

    @property
    def most_slots(self) -> int:
        """The kernels index a layer's KV cache with 32 bits."""
        shapes = (self._shards[0].shape, *self.shapes[1:])
        slots = (2**31 - 1) // (self.cells * max(shape.attention_width for shape in shapes))
        if not slots:
            raise BackendError("a layer's KV cache must stay under 2^31 elements: lower max_length")
        return min(slots, MAX_SLOTS)

    @property
    def pools_mib(self) -> list[int]:
        """Legion takes one size for all cards."""
        return [max(super().pools_mib)] * self.split.cards

    def as_held(self, shape: Shape) -> Shape:
        return shape.with_kv_repeated()

    @property
    def _shards(self) -> tuple[Shard, ...]:
        """The embedding and the head stay whole."""
        tokens = range(self.shapes[0].vocab)
        return tuple(replace(shard, tokens=tokens) for shard in super()._shards)

    def _scratch_bytes(self, shard: Shard) -> int:
        shape = shard.shape
        hidden, width, item_bytes = shape.hidden, shape.attention_width, self._item_bytes
        # Each layer owns copies of QKV and of the attention's output, a buffer for each norm, and
        # rotary scratch in complex64. OPT takes a little less.
        layer_scratch = (4 * width + 2 * hidden + 8) * item_bytes + 8 * width
        # Layers take turns with the activations.
        activations = 7 * hidden + 4 * width + 3 * shape.intermediate
        received = 2 * hidden if shard.layers.start else 0
        logits = shape.vocab if shard.has_head else 0
        shared = (activations + received + logits) * item_bytes
        return self.rows * (shape.layers * layer_scratch + shared)
