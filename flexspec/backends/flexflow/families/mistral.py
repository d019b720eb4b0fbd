from dataclasses import replace

from ..config import Config, windows
from ..description import Description
from .llama import describe_like_llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def describe(config: Config) -> Description:
    config = {**_DEFAULTS, **config}
    model = describe_like_llama(config)
    return replace(model, windows=windows(config, model.layers, first_sliding=0))
