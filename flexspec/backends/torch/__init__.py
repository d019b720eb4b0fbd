"""transformers' own model classes, on the CPU or a GPU."""

from .loading import load

__all__ = ["load"]
