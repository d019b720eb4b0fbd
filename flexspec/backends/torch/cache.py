"""Keys and values: each slot owns its cells, and a pass shows them to the model as one batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

_SPARE_CELLS = 64


def capacity(cells: int) -> int:
    """What a buffer grows to when it must hold `cells`."""
    return cells + cells // 4 + _SPARE_CELLS


class Cells:
    """A slot's keys and values, as [1, head, cell, channel] for each layer.

    Callers know how many cells are live, so dropping the last ones takes no work. Layers with a
    window keep all their cells too, because a rewind can bring old ones back into view.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, str], torch.Tensor] = {}

    def write(self, name: tuple[int, str], start: int, states: torch.Tensor) -> torch.Tensor:
        """Store `states` from cell `start` on, and return a view of all cells up to their end."""
        _, heads, count, channels = states.shape
        end = start + count
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[2] < end:
            grown = states.new_empty(1, heads, capacity(end), channels)
            if buffer is not None:
                grown[:, :, :start] = buffer[:, :, :start]
            buffer = self._buffers[name] = grown
        buffer[:, :, start:end] = states
        return buffer[:, :, :end]

    def move(self, sources: torch.Tensor, start: int) -> None:
        for buffer in self._buffers.values():
            buffer[:, :, start : start + len(sources)] = buffer[:, :, sources]


class Span(NamedTuple):
    """The cells that one sequence of a pass fills."""

    cells: Cells
    start: int
    end: int


class PassCache(DynamicCache):  # type: ignore[misc]
    """The cache of one pass. Its new tokens are padded at the front, and its cells at the back."""

    def __init__(self, spans: Sequence[Span]) -> None:
        super().__init__()
        self._spans = spans
        self._length = max(span.end for span in spans)
        self._new = max(span.end - span.start for span in spans)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._write((layer_idx, "keys"), keys), self._write((layer_idx, "values"), values)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length - self._new

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self._length, 0

    def _write(self, name: tuple[int, str], states: torch.Tensor) -> torch.Tensor:
        if len(self._spans) == 1:
            return self._spans[0].cells.write(name, self._spans[0].start, states)
        sequences, heads, _, channels = states.shape
        # Zeros, because a mask does not hide a NaN.
        batch = states.new_zeros(sequences, heads, self._length, channels)
        for i, (cells, start, end) in enumerate(self._spans):
            new = states[i : i + 1, :, start - end :]
            batch[i : i + 1, :, :end] = cells.write(name, start, new)
        return batch
