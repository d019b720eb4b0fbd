"""What a backend is asked to load, and what it gives back."""

import threading
from dataclasses import dataclass, field

from ..checkpoints import Checkpoint
from .seam import Model


@dataclass(frozen=True)
class Job:
    checkpoints: list[Checkpoint]
    """The target, then its drafter."""
    dtype: str = "auto"
    device: str = "auto"
    max_length: int | None = None
    slots: int = 1

    @property
    def gpu_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)


@dataclass(frozen=True)
class Loaded:
    models: list[Model]
    max_length: int
    """Of prompt and output together."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held by whoever uses the models' slots."""
