"""The frequencies of rotary embeddings, with their scaling."""

import math
from dataclasses import dataclass

import numpy as np

from .config import Config, positive


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1
    """Of the cosines and sines."""
    llama3_rope: tuple[float, ...] = ()
    """For upstream's kernels, which compute the frequencies: theta and Llama 3's factor, low and
    high frequency factors and original context. Empty if those cannot give them."""


def rope_of(config: Config, head_size: int, context: int) -> Rope:
    """transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(each, dict) for each in given.values()):
        raise ValueError(f"rope settings {given!r}")
    rope = {"rope_theta": config.get("rope_theta") or 10000.0, **given}
    if {**config, **rope}.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial rotary embedding")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"rope type {kind!r}")
    theta = positive(rope, "rope_theta", float)
    # Rounded at each step as in transformers, because late positions magnify the last bit.
    powers = theta ** (np.arange(0, head_size, 2) / head_size)
    plain = 1 / powers.astype(np.float32)
    if kind == "default":
        return Rope(tuple(plain.tolist()), llama3_rope=(theta, 1, 1, 4, context))

    original = positive({**rope, **config}, "original_max_position_embeddings", int, context)
    factor = positive(rope, "factor", float, context / original if kind == "yarn" else None)

    def blend(slowed: np.ndarray | float) -> tuple[float, ...]:
        """Each frequency is slowed by the factor to that degree."""
        share = np.clip(slowed, 0, 1)
        return tuple((plain * (1 - share) + plain / factor * share).tolist())

    if kind == "linear":
        return Rope(blend(1))
    if kind == "yarn":
        first, last = _yarn_range(rope, head_size, theta, original)
        ramp = (np.arange(len(plain)) - first) / (last - first or 0.001)
        return Rope(blend(ramp), _yarn_scale(rope, factor))
    low = positive(rope, "low_freq_factor", float, 1)
    high = positive(rope, "high_freq_factor", float, 4)
    if low >= high:
        raise ValueError("low_freq_factor is not below high_freq_factor")
    turns = original * plain / math.tau
    return Rope(blend((high - turns) / (high - low)), 1, (theta, factor, low, high, original))


def _yarn_range(rope: Config, head_size: int, theta: float, original: int) -> tuple[float, float]:
    """The frequencies, by index, that make beta_fast and beta_slow turns in the first context."""
    if theta == 1:
        raise ValueError("rope_theta is 1 in config.json")
    turns = (
        positive(rope, key, float) if rope.get(key) else default
        for key, default in (("beta_fast", 32), ("beta_slow", 1))
    )
    first, last = (head_size / 2 * math.log(original / (math.tau * n), theta) for n in turns)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _yarn_scale(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    scale = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own, shared = (positive(rope, key, float) for key in ("mscale", "mscale_all_dim"))
        scale = (1 + growth * own) / (1 + growth * shared)
    return float(positive(rope, "attention_factor", float, scale))
