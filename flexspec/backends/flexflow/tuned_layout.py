"""The allocations of native/tuned/shard.cc and device.cc."""

from ...system.memory import MIB
from .layout import Layout
from .shape import Shape
from .split import Shard


class TunedLayout(Layout):
    # cuBLAS's workspace, and the parts of attention over a split context.
    FIXED_BYTES = (32 + 9) * MIB
    LARGER_PASSES = (1024, 512, 256)
    OFFLOADS_BY_STAGE = True
    _HEAD_ROWS = 128

    def _largest_matrix(self, shape: Shape) -> int:
        """A gate and its up projection travel as one."""
        up = shape.UP_MATRICES * shape.intermediate * shape.hidden
        return max(up, super()._largest_matrix(shape))

    def _scratch_bytes(self, shard: Shard) -> int:
        shape = shard.shape
        width = shape.attention_width
        wide = max(width + 2 * shape.kv_width, shape.UP_MATRICES * shape.intermediate)
        rows = self.rows * (3 * shape.hidden + width + wide) * self._item_bytes
        rotations = 4 * self.rows * shape.head_size
        scores = self._HEAD_ROWS * shape.vocab * self._item_bytes + 8 * shard.whole.vocab
        # The last part is for the description of a pass, and alignment.
        return rows + rotations + shard.has_head * scores + MIB
