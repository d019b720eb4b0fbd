"""How much memory the engine takes of each card. Its paths add their own formulas."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from ...system.memory import NCCL_MIB, OUTSIDE_MIB, whole_mib
from ..seam import MAX_TREE_NODES
from .shape import Shape
from .split import Shard, Split

MAX_SLOTS = 64


@dataclass(frozen=True)
class Layout(ABC):
    """All that decides how much memory the engine takes. Every model has the same slots."""

    FIXED_BYTES: ClassVar[int]
    LARGER_PASSES: ClassVar[tuple[int, ...]] = ()
    """Other values that `rows` can have, best first."""
    OFFLOADS_BY_STAGE: ClassVar[bool] = False
    """Whether the stages may offload different numbers of layers."""

    shapes: tuple[Shape, ...]
    """The target, then its drafters."""
    dtype: str
    max_length: int
    slots: int = 1
    offloaded: tuple[int, ...] = ()
    """Layers of each stage of the target. Their matrices visit a card in turn."""
    rows: int = 128
    """The most tokens of a pass."""
    split: Split = field(default_factory=Split)
    """Of the target."""

    @property
    def cells(self) -> int:
        return self.max_length + MAX_TREE_NODES

    @property
    def most_slots(self) -> int:
        return MAX_SLOTS

    @property
    def is_half(self) -> bool:
        return self.dtype == "float16"

    @property
    def offloaded_layers(self) -> int:
        return sum(self.offloaded)

    def offloading(self, layers: int) -> Self:
        """With that many layers of each stage on the host, or all that it has."""
        stages = self.split.stages(self.shapes[0].layers)
        return replace(self, offloaded=tuple(min(layers, len(stage)) for stage in stages))

    @property
    def offloaded_bytes(self) -> int:
        return sum(map(self._offloaded_bytes, self._shards))

    @property
    def staging_mib(self) -> int:
        """On each card."""
        if not self.offloaded_layers:
            return 0
        largest = max(self._largest_matrix(shard.shape) for shard in self._shards)
        return whole_mib(largest * self._item_bytes)

    @property
    def pools_mib(self) -> list[int]:
        """Of each card. The first has the drafters too."""
        sizes = [self._held_bytes(shard) - self._offloaded_bytes(shard) for shard in self._shards]
        for drafter in self.shapes[1:]:
            sizes[0] += self._held_bytes(*Split().shards(self.as_held(drafter)))
        staging_mib = self.staging_mib
        return [whole_mib(self.FIXED_BYTES + size) + staging_mib for size in sizes]

    @property
    def pool_mib(self) -> int:
        return max(self.pools_mib)

    @property
    def outside_mib(self) -> int:
        """What the libraries take of each card."""
        return OUTSIDE_MIB + (NCCL_MIB if self.split.tensor > 1 else 0)

    def as_held(self, shape: Shape) -> Shape:
        return shape

    @property
    def _shards(self) -> tuple[Shard, ...]:
        return self.split.shards(self.as_held(self.shapes[0]))

    @property
    def _item_bytes(self) -> int:
        return 2 if self.is_half else 4

    def _largest_matrix(self, shape: Shape) -> int:
        return max(shape.layer_matrices())

    def _offloaded_bytes(self, shard: Shard) -> int:
        layers = self.offloaded[shard.stage] if self.offloaded else 0
        return layers * sum(shard.shape.layer_matrices()) * self._item_bytes

    def _held_bytes(self, shard: Shard) -> int:
        kv_cache = len(shard.layers) * 2 * self.slots * self.cells * shard.shape.kv_width
        return (shard.weight_count + kv_cache) * self._item_bytes + self._scratch_bytes(shard)

    @abstractmethod
    def _scratch_bytes(self, shard: Shard) -> int: ...
