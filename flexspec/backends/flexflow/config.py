"""Values of a config.json, checked."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]


def positive(values: Config, key: str, kind: type, default: float | None = None) -> Any:
    value: Any = default if values.get(key) is None else values[key]
    if type(value) not in (int, kind) or not 0 < value < 2**31:
        raise ValueError(f"{key} is {value!r} in config.json")
    return kind(value)


def windows(config: Config, layers: int, first_sliding: int) -> tuple[int, ...]:
    """By layer_types, or else sliding_window from that layer on."""
    window = 0 if config["sliding_window"] is None else positive(config, "sliding_window", int)
    types = config.get("layer_types")
    if types is None:
        return tuple(window if layer >= first_sliding else 0 for layer in range(layers))
    known = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(f"layer_types in config.json is not a list of {layers}")
    if unknown := [each for each in types if str(each) not in known]:
        raise ValueError(f"layers of type {unknown[0]!r}" + ("" if window else ", with no window"))
    return tuple(known[each] for each in types)
