"""Mode auto: measure acceptance and costs while decoding, and draft what pays."""

from .planner import Planner

__all__ = ["Planner"]
