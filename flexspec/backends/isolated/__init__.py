"""Either backend in a child process. The seam is the boundary, so decoding stays in the parent."""

from .proxy import load

__all__ = ["load"]
