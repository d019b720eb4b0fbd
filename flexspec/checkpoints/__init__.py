"""From a model's name to its config, tokenizer, chat template and tensors."""

from .agreement import require_same_tokens
from .chat_template import ChatTemplate
from .checkpoint import Checkpoint
from .locate import fingerprint
from .messages import check_messages
from .tensors import MappedTensors, Stored, Tensors
from .tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "Checkpoint",
    "MappedTensors",
    "Stored",
    "Tensors",
    "Tokenizer",
    "check_messages",
    "fingerprint",
    "require_same_tokens",
]
