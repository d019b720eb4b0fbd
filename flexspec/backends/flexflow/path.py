"""What differs between the engine's two paths while a model loads."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

from numpy.typing import NDArray

from .layout import Layout
from .model import EngineModel
from .shape import Parameter, Shape
from .split import Split
from .switches import Switches


@dataclass(frozen=True)
class EnginePath(ABC):
    LAYOUT: ClassVar[type[Layout]]
    MODEL: ClassVar[type[EngineModel]]
    PATIENCE_SECONDS: ClassVar[int] = 120
    """A pass whose cards have waited this long for each other has failed."""

    native: ModuleType
    layout: Layout

    @abstractmethod
    def start(self, gpu: int, switches: Switches) -> None:
        """On the layout's cards, from `gpu` on."""

    @abstractmethod
    def add(self, shape: Shape, split: Split, offloaded: tuple[int, ...]) -> int:
        """Builds a model in the engine, and returns its number. `offloaded` is as in Layout."""

    @abstractmethod
    def set_weight(
        self, number: int, shape: Shape, split: Split, parameter: Parameter, values: NDArray[Any]
    ) -> None:
        """`values` are those of the whole model."""
