"""What the engine's two paths share of the seam: cache moves wait for their slot's next pass."""

import os
from dataclasses import dataclass
from types import ModuleType

from ...errors import BackendError, OutOfMemoryError
from ...system.loader import nccl_in_use
from ..seam import Integers, Model

Moves = list[tuple[int, int]]
"""Cells, as source and destination."""

_WHEN_NCCL_FAILS = (
    "NCCL_DEBUG=WARN says more. Try NCCL_P2P_DISABLE=1, NCCL_SOCKET_IFNAME=lo, "
    "FLEXSPEC_CUDA_GRAPHS=0, a larger /dev/shm in a container, another library than {} "
    "(FLEXSPEC_NCCL), or pipeline_parallel, which needs no NCCL."
)


@dataclass(frozen=True)
class Handle:
    native: ModuleType
    number: int
    dtype: str
    rows: int


class EngineModel(Model):
    def __init__(
        self, name: str, vocab_size: int, max_length: int, slots: int, handle: Handle
    ) -> None:
        super().__init__(name, vocab_size, max_length, slots)
        self._handle = handle
        self._process = os.getpid()
        self.has_failed = False
        self._moves: list[Moves] = [[] for _ in range(slots)]

    def _compact(self, slot: int, committed: int, path: Integers) -> None:
        moves = [(source, to) for source, to in self._moves[slot] if to < committed]
        # A path ascends, so its last node is in place only if all are.
        if len(path) and path[-1] != len(path) - 1:
            cells = enumerate((committed + node for node in path.tolist()), committed)
            moves += [(source, to) for to, source in cells if source != to]
        self._moves[slot] = moves

    def _take_moves(self, slot: int) -> Moves:
        moves, self._moves[slot] = self._moves[slot], []
        return moves

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise BackendError(
                "the engine does not survive a fork: make a new LLM in the forked process"
            )


def failure_of(name: str, error: MemoryError | RuntimeError) -> BackendError:
    """For what the native code raises."""
    if isinstance(error, MemoryError):
        return OutOfMemoryError(
            f"the memory that was planned for {name} could not be allocated. Free the GPU of other "
            "work, or lower max_batch or max_length in a new process."
        )
    fix = "Run: flexspec doctor --run"
    if "out of memory" in str(error).lower():
        fix = "Free the GPUs of other work, or lower max_batch or max_length in a new process."
    elif "NCCL" in str(error):
        fix = _WHEN_NCCL_FAILS.format(nccl_in_use())
    return BackendError(f"the engine failed on {name} ({error}). {fix}")
