"""From a model's name to its config, tokenizer and tensors."""

from .checkpoint import Checkpoint
from .locate import fingerprint
from .tensors import Tensors

__all__ = ["Checkpoint", "Tensors", "fingerprint"]
