"""Block FP8, as in Qwen3-32B-FP8: E4M3 projections, with a scale for each square block."""

import torch


def quantize(weights, block=128):
    """Edits a checkpoint's tensors in place. Each projection must be of whole blocks."""
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weight = weights[name]
        blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        scales = scales.to(weight.dtype)
        weights[name] = (blocks / scales).reshape_as(weight).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()


def dequantize(weights, block=128):
    """In place, into the scales' dtype."""
    for name in [name for name in weights if f"{name}_scale_inv" in weights]:
        scales = weights.pop(f"{name}_scale_inv")
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
        weights[name] = weights[name].to(scales.dtype) * spread
