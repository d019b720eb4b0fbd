"""From a model's name to its config, tokenizer, chat template and tensors."""

from .agreement import require_same_tokens
from .chat_template import ChatTemplate
from .checkpoint import Checkpoint
from .flexflow_cache import Cache
from .inventory import CachedModel, flexflow_models, hub_folder, hub_models
from .locate import fingerprint
from .messages import check_messages
from .tensors import MappedTensors, Stored, Tensors, numpy_type
from .tokenizer import Tokenizer

__all__ = [
    "Cache",
    "CachedModel",
    "ChatTemplate",
    "Checkpoint",
    "MappedTensors",
    "Stored",
    "Tensors",
    "Tokenizer",
    "check_messages",
    "fingerprint",
    "flexflow_models",
    "hub_folder",
    "hub_models",
    "numpy_type",
    "require_same_tokens",
]
