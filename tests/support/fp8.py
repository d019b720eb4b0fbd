"""Block FP8 checkpoints, laid out as Qwen3-32B-FP8 is."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch

from .models import edited_copy

MAXIMAL, LARGEST_SUBNORMAL = 448.0, 7 / 512
# What each block's largest weight is stored as, in turn. Neighbours' scales then differ up to
# 32,768-fold, some blocks reach the top of e4m3, and some are subnormal throughout.
PEAKS = (MAXIMAL, LARGEST_SUBNORMAL, 30.0, 0.4, 200.0, 3.0, 0.05)


class Quantised(NamedTuple):
    folder: Path
    twin: Path
    """The same values in float32, for transformers."""


def _spread(scales, block, shape):
    whole = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return whole[: shape[0], : shape[1]]


def quantize(weights, block=(128, 128), scales="bfloat16", peaks=(MAXIMAL,)):
    """The projections of a checkpoint's tensors, in place."""
    peaks = itertools.cycle(peaks)
    for name in sorted(name for name in weights if name.endswith("_proj.weight")):
        values = weights[name].float()
        largest = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
        stored_as = largest.new_tensor([next(peaks) for _ in range(largest.numel())])
        scale = (largest / stored_as.view_as(largest)).to(getattr(torch, scales))
        codes = (values / _spread(scale, block, values.shape)).clamp(-MAXIMAL, MAXIMAL)
        weights[name], weights[f"{name}_scale_inv"] = codes.to(torch.float8_e4m3fn), scale


def dequantize(weights, block=(128, 128), dtype="float32"):
    """In place."""
    for name in [name for name in weights if f"{name}_scale_inv" in weights]:
        spread = _spread(weights.pop(f"{name}_scale_inv"), block, weights[name].shape)
        weights[name] = (weights[name].float() * spread).to(getattr(torch, dtype))


def save_fp8(source, destination, block=(128, 128), scales="bfloat16"):
    """Quantises the projections of the model in `source`. The rest keeps its type."""
    settings = dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=block
    )

    def quantise(weights):
        quantize(weights, block, scales, PEAKS)

    def restore(weights):
        quantise(weights)
        dequantize(weights, block)

    return Quantised(
        edited_copy(
            source, destination / "fp8", quantise, config=dict(quantization_config=settings)
        ),
        edited_copy(source, destination / "twin", restore),
    )
