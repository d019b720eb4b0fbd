"""Starts Legion, and loads a model into FlexFlow."""

from typing import Any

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
            slots=layout.slots,
            cells=layout.cells,
            rows=layout.rows,
            pool_mib=layout.pool_mib,
            offloaded_mib=whole_mib(layout.offloaded_bytes),
            staging_mib=layout.staging_mib,
        )

    def add(self, shape: Shape, split: Split, offloaded_layers: int) -> int:
        sizes = shape.for_engine(self.native, self.layout.is_half, offloaded_layers)
        return int(getattr(self.native, f"add_{shape.FAMILY}")(sizes))

    def set_weight(
        self, number: int, shape: Shape, split: Split, parameter: Parameter, values: NDArray[Any]
    ) -> None:
        layer, _, kind = parameter.name.rpartition(".")
        self.native.set_weight(number, layer, values, kind == "bias")
