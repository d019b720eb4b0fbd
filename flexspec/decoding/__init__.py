"""Drafting, verification and stopping. Written once, against the seam."""

from .drafter import ModelDrafter
from .loop import Step, decode
from .stopping import Stopping

__all__ = ["ModelDrafter", "Step", "Stopping", "decode"]
