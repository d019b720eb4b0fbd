"""Plain causal passes over a text, which start from as much of an earlier text as they can."""

import copy
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from ..seam import Integers, shared_length
from .cache import Cells, PassCache, Span
from .network import Network


class Reader(Protocol):
    def read(self, text: Integers, committed: int, positions: Integers) -> torch.Tensor:
        """The logits at `positions`, which ascend and lie past the first `committed` tokens."""


class TruncatingReader:
    """For keys and values, which can be cut back to any length."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cells = Cells()
        self._text: Integers = np.empty(0, np.int32)

    def read(self, text: Integers, committed: int, positions: Integers) -> torch.Tensor:
        start = shared_length(self._text, _before(text, positions))
        self._text = text[:start]
        cache = PassCache([Span(self._cells, start, len(text))])
        logits, _ = _run(self._network, text, start, positions, cache)
        self._text = text
        return logits


@dataclass
class _Snapshot:
    text: Integers = field(default_factory=lambda: np.empty(0, np.int32))
    cache: Any = None

    def starts(self, text: Integers) -> bool:
        return shared_length(self.text, text) == len(self.text)


class CopyingReader:
    """For states that cannot be rolled back: nodes are read into a copy of the cache."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._settled = _Snapshot()  # of committed text only
        self._latest = _Snapshot()

    def read(self, text: Integers, committed: int, positions: Integers) -> torch.Tensor:
        # The pass changes this cache in place, so an interrupted one must not leave it behind.
        start, self._latest = self._latest, _Snapshot()
        if len(start.text) <= committed or not start.starts(_before(text, positions)):
            self._settle(text[:committed], start)
            start = copy.deepcopy(self._settled)
        logits, cache = _run(self._network, text, len(start.text), positions, start.cache)
        self._latest = _Snapshot(text, cache)
        return logits

    def _settle(self, text: Integers, latest: _Snapshot) -> None:
        usable = [each for each in (latest, self._settled) if each.starts(text)]
        best = max(usable, key=lambda each: len(each.text), default=_Snapshot())
        self._settled = _Snapshot()
        if len(best.text) < len(text):
            _, cache = _run(self._network, text, len(best.text), np.empty(0, np.int32), best.cache)
            best = _Snapshot(text, cache)
        self._settled = best


def _run(
    network: Network, text: Integers, start: int, positions: Integers, cache: Any
) -> tuple[torch.Tensor, Any]:
    logits, cache = network.run(
        text[None, start:], np.arange(start, len(text))[None], positions - start, cache
    )
    return logits[0], cache


def _before(text: Integers, positions: Integers) -> Integers:
    """The part that need not be read again. A pass takes at least one token."""
    return text[: positions[0] if len(positions) else -1]
