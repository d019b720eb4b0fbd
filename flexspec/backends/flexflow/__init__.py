"""The engine, in this process. Native code loads only when a model does."""

from ...system.obstacles import Obstacle
from .loading import can_hold, has_legion, load
from .support import has_bfloat16, obstacles
from .switches import uses_graphs

__all__ = ["Obstacle", "can_hold", "has_bfloat16", "has_legion", "load", "obstacles", "uses_graphs"]
