"""Starts the tuned path, and gives each card its shard of a model."""

from typing import Any

from numpy.typing import NDArray

from ..seam import MAX_TREE_NODES
from .path import EnginePath
from .shape import Parameter, Shape
from .split import Split
from .switches import Switches
from .tuned_layout import TunedLayout
from .tuned_model import TunedModel


class TunedPath(EnginePath):
    LAYOUT = TunedLayout
    MODEL = TunedModel

    def start(self, gpu: int, switches: Switches) -> None:
        layout = self.layout
        self.native.start(
            gpu=gpu,
            tensor=layout.split.tensor,
            pipeline=layout.split.pipeline,
            patience=self.PATIENCE_SECONDS,
            slots=layout.slots,
            cells=layout.cells,
            rows=layout.rows,
            tree_nodes=MAX_TREE_NODES,
            graphs=switches.graphs,
            graph_upload=switches.graph_upload,
        )

    def add(self, shape: Shape, split: Split, offloaded: tuple[int, ...]) -> int:
        shards = [
            each.shape.for_engine(
                self.native, self.layout.is_half, offloaded[each.stage] if offloaded else 0
            )
            for each in split.shards(shape)
        ]
        return int(getattr(self.native, f"add_{shape.FAMILY}")(shards))

    def set_weight(
        self, number: int, shape: Shape, split: Split, parameter: Parameter, values: NDArray[Any]
    ) -> None:
        for card, shard in enumerate(split.shards(shape)):
            if name := shard.own_name(parameter):
                layer, _, kind = name.rpartition(".")
                share = shard.cut(parameter, values)
                self.native.set_weight(number, card, layer, share, kind == "bias")
