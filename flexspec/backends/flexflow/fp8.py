"""Which quantised checkpoints the engine serves: those whose layers are all in block FP8."""

import re
from dataclasses import replace

from .description import SCALE_BLOCK, Description


def quantized(model: Description, settings: object) -> Description:
    """`settings` is the config's quantization_config."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(settings, dict) or method != "fp8":
        raise ValueError(f"quantised weights, method {method!r}")
    block = settings.get("weight_block_size", [128, 128])
    sides = block if isinstance(block, list) and len(block) == 2 else [None]
    if not all(type(side) is int and side > 0 and side % SCALE_BLOCK == 0 for side in sides):
        raise ValueError(f"FP8 with weight_block_size {block}, not multiples of {SCALE_BLOCK}")
    model = replace(model, fp8_block=(block[0], block[1]))
    usual = {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "float"}
    features: dict[str, object] = {
        f"FP8 with {key} {settings.get(key)!r}": str(settings.get(key) or value).lower() != value
        for key, value in usual.items()
    }
    spared = _spared(model, settings.get("modules_to_not_convert", settings.get("ignored_layers")))
    features[f"FP8 that leaves out {spared}"] = spared
    features["FP8 outside the layers (modules_to_convert)"] = settings.get("modules_to_convert")
    features[f"FP8 with a hidden or intermediate size that {SCALE_BLOCK} does not divide"] = (
        model.hidden % SCALE_BLOCK or model.intermediate % SCALE_BLOCK
    )
    return model.declining(features)


def _spared(model: Description, patterns: object) -> str | None:
    """A layer's matrix that one of them matches: as its end, or as a regex for its start."""
    if not patterns:
        return None
    if not isinstance(patterns, list):
        raise ValueError(f"modules_to_not_convert is {patterns!r} in config.json")
    ends = tuple(map(str, patterns))
    try:
        starts = re.compile(rf"(?:{'|'.join(ends)})(?:(?<=\.)|\.|$)")
    except re.error as error:
        raise ValueError(f"modules_to_not_convert in config.json: {error}") from None
    modules = (
        model.prefixes[0] + model.stored_name(source.name).removesuffix(".weight")
        for parameter in model.parameters()
        if parameter.kind == "fp8"
        for source in parameter.sources
    )
    return next((name for name in modules if name.endswith(ends) or starts.match(name)), None)
