"""A tiny LLaMA for the smoke test, and what it says according to plain NumPy."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from ..checkpoints import numpy_type

Array = NDArray[Any]
Weights = dict[str, Array]

PROMPT = [11, 22, 33, 44, 55]
NEW_TOKENS = 16
# With this seed each token leads by far more than float16's rounding, so the output is certain.
_SEED = 69
DRAFTER_NOISE = 0.09
_VOCAB, _HEADS, _HEAD_SIZE, _LAYERS = 128, 2, 64, 2
_WIDTH = _HEADS * _HEAD_SIZE
_FP8_BLOCK = 128
_EPSILON, _THETA = 1e-6, 10000.0
_PROJECTIONS = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]


def make_weights(noise: float = 0.0, width: int = _WIDTH, vocab: int = _VOCAB) -> Weights:
    """With noise, a partly wrong drafter."""
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (vocab, width),
        "model.norm": (width,),
        "lm_head": (vocab, width),
    }
    for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
        shapes |= {f"{layer}.{name}_proj": (width, width) for name in _PROJECTIONS}
        shapes |= {f"{layer}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    random = np.random.RandomState(_SEED)  # unlike default_rng's, its stream never changes
    scale = 0.1 * (_WIDTH / width) ** 0.5  # keeps the logits' size
    weights = {}
    for name, shape in shapes.items():
        values = scale * (random.standard_normal(shape) + noise * random.standard_normal(shape))
        weights[f"{name}.weight"] = (values + (len(shape) == 1)).astype(np.float16)
    return weights


def save(weights: Weights, folder: Path, **changes: object) -> Path:
    config = {
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": _VOCAB,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_attention_heads": _HEADS,
        "num_hidden_layers": _LAYERS,
        "max_position_embeddings": 64,
        "rms_norm_eps": _EPSILON,
        "rope_theta": _THETA,
        "eos_token_id": None,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_sized(
    folder: Path, sizes: tuple[int, int, int, int], context: int, in_fp8: bool, **changes: object
) -> Path:
    """Of that width, vocabulary, heads and key heads. Its values are the same in FP8."""
    width, vocab, heads, key_heads = sizes
    weights = {}
    for name, values in make_weights(0, width, vocab).items():
        if "k_proj" in name or "v_proj" in name:
            values = values[: width // heads * key_heads]
        weights[name] = values
        if name.endswith("_proj.weight"):
            blocks = np.indices([side // _FP8_BLOCK for side in values.shape])
            scales = 0.5 ** (3 + blocks.sum(axis=0) % 4)
            spread = np.kron(scales, np.ones((_FP8_BLOCK, _FP8_BLOCK)))
            codes = (values / spread).astype(numpy_type("float8_e4m3fn"))
            weights[name] = codes if in_fp8 else (codes * spread).astype(np.float16)
            if in_fp8:
                weights[f"{name}_scale_inv"] = scales.astype(np.float32)
        elif changes.get("model_type") == "qwen3" and "input_layernorm" in name:
            for part in "qk":
                head_norm = name.replace("input_layernorm", f"self_attn.{part}_norm")
                weights[head_norm] = values[: width // heads]
    if in_fp8:
        block = [_FP8_BLOCK, _FP8_BLOCK]
        changes["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    changes |= dict(num_attention_heads=heads, num_key_value_heads=key_heads, vocab_size=vocab)
    changes |= dict(hidden_size=width, intermediate_size=width, head_dim=width // heads)
    return save(weights, folder, **changes, max_position_embeddings=context)


def greedy(weights: Weights) -> list[int]:
    tokens = list(PROMPT)
    for _ in range(NEW_TOKENS):
        tokens.append(int(logits(weights, tokens)[-1].argmax()))
    return tokens[len(PROMPT) :]


def logits(weights: Weights, tokens: list[int]) -> Array:
    def linear(name: str, x: Array) -> Array:
        return np.asarray(x @ weights[f"{name}.weight"].T)

    def norm(name: str, x: Array) -> Array:
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)
        return np.asarray(x / scale * weights[f"{name}.weight"])

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in (f"model.layers.{index}" for index in range(_LAYERS)):
        normed = norm(f"{layer}.input_layernorm", x)
        mixed = _attend(*(linear(f"{layer}.self_attn.{name}_proj", normed) for name in "qkv"))
        x = x + linear(f"{layer}.self_attn.o_proj", mixed)
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear("lm_head", norm("model.norm", x))


def _attend(*projected: Array) -> Array:
    count, half = len(projected[0]), _HEAD_SIZE // 2
    queries, keys, values = (x.reshape(count, _HEADS, -1).swapaxes(0, 1) for x in projected)
    # Rotary embedding, with a head's two halves as the real and imaginary parts.
    turns = np.exp(1j * np.outer(np.arange(count), _THETA ** (-np.arange(half) / half)))
    queries, keys = ((x[..., :half] + 1j * x[..., half:]) * turns for x in (queries, keys))
    scores = (queries @ keys.conj().swapaxes(1, 2)).real / np.sqrt(_HEAD_SIZE)
    shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
    mixed = shares / shares.sum(-1, keepdims=True) @ values
    return np.asarray(mixed.swapaxes(0, 1).reshape(count, _WIDTH))
