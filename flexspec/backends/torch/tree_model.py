"""The seam on a model that takes positions and a mask: many slots' trees in one pass."""

import torch

from ..seam import Integers, Model, Scores, Work
from .batch import Batch, Windows, cell_count, group
from .cache import Cells, PassCache, Span
from .network import Network, to_scores


class TreeModel(Model):
    memory_errors = (torch.OutOfMemoryError,)

    def __init__(
        self, name: str, network: Network, max_length: int, slots: int, windows: Windows
    ) -> None:
        super().__init__(name, network.vocab_size, max_length, slots)
        self.network = network
        self._windows = windows
        self._cells = [Cells() for _ in range(slots)]

    @torch.inference_mode()
    def _forward(self, works: list[Work], top_k: int, logits: bool) -> list[Scores]:
        by_slot: dict[int, Scores] = {}
        for alike in group(works):
            counts = [len(work.rows) for work in alike]
            scores = to_scores(self._logits(alike), counts, top_k, logits)
            by_slot.update(zip((work.slot for work in alike), scores, strict=True))
        return [by_slot[work.slot] for work in works]

    def _logits(self, works: list[Work]) -> torch.Tensor:
        network, batch = self.network, Batch(works)
        spans = [
            Span(self._cells[work.slot], work.state.committed + work.resident, cell_count(work))
            for work in works
        ]
        masks = batch.masks(self._windows, network.dtype, network.device)
        logits, _ = network.run(
            batch.tokens, batch.positions, batch.columns, PassCache(spans), masks
        )
        rows = logits.flatten(0, 1)
        return rows if len(rows) == len(batch.asked) else rows[network.indices(batch.asked)]

    @torch.inference_mode()
    def _compact(self, slot: int, committed: int, path: Integers) -> None:
        if not committed + len(path):
            self._cells[slot] = Cells()
        elif len(path) and path[-1] != len(path) - 1:
            self._cells[slot].move(self.network.indices(path + committed), committed)
