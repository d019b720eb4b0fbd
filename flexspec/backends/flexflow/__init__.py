"""FlexFlow's kernels, in this process. Native code loads only when a model does."""

from .engine import can_hold, load
from .support import Obstacle, obstacles

__all__ = ["Obstacle", "can_hold", "load", "obstacles"]
