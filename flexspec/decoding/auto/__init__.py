"""Mode auto: measure acceptance and costs while decoding, and draft what pays."""

from .planner import Outcome, Planner

__all__ = ["Outcome", "Planner"]
