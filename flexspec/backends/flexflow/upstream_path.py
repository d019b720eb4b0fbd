"""Starts Legion, and loads a model into FlexFlow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...system.memory import whole_mib
from .path import EnginePath
from .shape import Parameter, Shape
from .split import Split
from .switches import Switches
from .upstream_layout import UpstreamLayout
from .upstream_model import UpstreamModel


class UpstreamPath(EnginePath):
    LAYOUT = UpstreamLayout
    MODEL = UpstreamModel

    def start(self, gpu: int, switches: Switches) -> None:
        layout = self.layout
        self.native.start(
            gpu=gpu,
            cards=layout.split.cards,
            slots=layout.slots,
            cells=layout.cells,
            rows=layout.rows,
            pool_mib=layout.pool_mib,
            offloaded_mib=whole_mib(layout.offloaded_bytes),
            staging_mib=layout.staging_mib,
            patience=self.PATIENCE_SECONDS if layout.split.tensor > 1 else 0,
        )

    def add(self, shape: Shape, split: Split, offloaded: tuple[int, ...]) -> int:
        sizes = shape.for_engine(self.native, self.layout.is_half, max(offloaded, default=0))
        later_stages = [stage.start for stage in split.stages(shape.layers)[1:]]
        spread = self.native.Spread(split.tensor, later_stages)
        return int(getattr(self.native, f"add_{shape.FAMILY}")(sizes, spread))

    def set_weight(
        self, number: int, shape: Shape, split: Split, parameter: Parameter, values: NDArray[Any]
    ) -> None:
        layer, _, kind = parameter.name.rpartition(".")
        if split.tensor > 1 and layer.startswith("layers."):
            parts = [shard.cut(parameter, values) for shard in split.shards(shape)[: split.tensor]]
            values = np.concatenate(parts)
        self.native.set_weight(number, layer, values, kind == "bias")
