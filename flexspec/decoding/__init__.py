"""Drafting, verification, stopping and batching. Written once, against the seam."""

from .decoder import Decoder
from .distribution import Distribution
from .drafters import Drafter, ModelDrafter, NgramDrafter
from .request import Request, Step
from .scheduler import Scheduler
from .shape import Shape
from .stopping import Stopping
from .verifiers import make_verifier

__all__ = [
    "Decoder",
    "Distribution",
    "Drafter",
    "ModelDrafter",
    "NgramDrafter",
    "Request",
    "Scheduler",
    "Shape",
    "Step",
    "Stopping",
    "make_verifier",
]
