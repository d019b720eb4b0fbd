from dataclasses import replace

from ..config import Config
from ..description import Description
from . import qwen2


def describe(config: Config) -> Description:
    has_bias = bool(config.get("attention_bias"))
    model = qwen2.describe({"head_dim": 128, **config})
    return replace(model, head_norms=True, qkv_bias=has_bias, out_bias=has_bias)
