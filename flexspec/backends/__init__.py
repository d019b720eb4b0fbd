"""The backends behind the seam, and the choice between them."""

from .job import Job, Loaded
from .selection import choose, load

__all__ = ["Job", "Loaded", "choose", "load"]
