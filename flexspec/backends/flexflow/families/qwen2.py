"""Also Qwen2.5."""

from dataclasses import replace

from ..config import Config, windows
from ..description import Description
from .llama import describe_like_llama

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def describe(config: Config) -> Description:
    config = {**_DEFAULTS, **config}
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    first_sliding = config.get("max_window_layers", 28)
    if type(first_sliding) is not int:
        raise ValueError(f"max_window_layers is {first_sliding!r} in config.json")
    model = describe_like_llama(config)
    return replace(model, qkv_bias=True, windows=windows(config, model.layers, first_sliding))
