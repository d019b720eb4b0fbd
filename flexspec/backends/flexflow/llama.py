"""A Hugging Face LLaMA as the engine wants it: a shape, and one array per layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoints import Checkpoint
from ...errors import ModelError

Config = Mapping[str, Any]

MAX_LAYERS = 100


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_theta: float
    rope_factor: float
    rope_low_frequency: float
    rope_high_frequency: float
    rope_original_context: int

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size


def _rope(config: Config) -> dict[str, Any]:
    """transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = config.get("rope_theta") or 10000.0
    return {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}


def _positive(values: Config, key: str, kind: type, default: float | None = None) -> Any:
    value: Any = default if values.get(key) is None else values[key]
    if type(value) not in (int, kind) or not 0 < value < 2**31:
        raise ValueError(f"{key} is {value!r} in config.json")
    return kind(value)


def shape_of(config: Config) -> Shape:
    hidden, heads = (_positive(config, key, int) for key in ("hidden_size", "num_attention_heads"))
    rope = _rope(config)
    scaling = rope if rope["rope_type"] == "llama3" else {}
    context = config.get("max_position_embeddings", 2048)
    return Shape(
        vocab=_positive(config, "vocab_size", int),
        hidden=hidden,
        intermediate=_positive(config, "intermediate_size", int),
        layers=_positive(config, "num_hidden_layers", int),
        heads=heads,
        kv_heads=_positive(config, "num_key_value_heads", int, heads),
        head_size=_positive(config, "head_dim", int, hidden // heads),
        norm_epsilon=_positive(config, "rms_norm_eps", float, 1e-6),
        rope_theta=_positive(rope, "rope_theta", float),
        rope_factor=_positive(scaling, "factor", float, 1),
        rope_low_frequency=_positive(scaling, "low_freq_factor", float, 1),
        rope_high_frequency=_positive(scaling, "high_freq_factor", float, 4),
        rope_original_context=_positive(scaling, "original_max_position_embeddings", int, context),
    )


def unsupported(config: Config) -> Iterator[str]:
    """The features of a model that the engine has no kernels for."""
    if config.get("model_type") != "llama":
        yield f"model type {config.get('model_type')!r}"
        return
    try:
        shape = shape_of(config)
    except ValueError as error:
        yield str(error)
        return
    rope = _rope(config)
    activation = config.get("hidden_act", "silu")
    widest = max(shape.vocab, shape.intermediate, 3 * shape.attention_width)
    features = {
        f"head size {shape.head_size}, not 64 or 128": shape.head_size not in (64, 128),
        f"hidden size {shape.hidden}, not a multiple of 32": shape.hidden % 32,
        f"{shape.heads} heads over {shape.kv_heads} key heads": shape.heads % shape.kv_heads,
        f"{shape.layers} layers, more than {MAX_LAYERS}": shape.layers > MAX_LAYERS,
        "a matrix of 2^31 elements or more": widest * shape.hidden >= 2**31,
        f"activation {activation!r}": activation != "silu",
        f"rope type {rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3"),
        "equal rope frequency factors": shape.rope_low_frequency == shape.rope_high_frequency,
        "partial rotary embedding": {**config, **rope}.get("partial_rotary_factor")
        not in (None, 1),
        "biases": config.get("attention_bias") or config.get("mlp_bias"),
        "quantised weights": config.get("quantization_config"),
    }
    yield from (feature for feature, present in features.items() if present)


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor. Each block of `head_size` rows is repeated `repeats` times."""

    name: str
    shape: tuple[int, ...]
    repeats: int = 1


class Weights:
    """Checks every tensor's name and shape when made, and reads one layer at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.shape = shape_of(checkpoint.config)
        self._tensors = checkpoint.open_tensors()
        self.layers = dict(self._sources(bool(checkpoint.config.get("tie_word_embeddings"))))
        for sources in self.layers.values():
            for source in sources:
                if problem := self._tensors.problem(source.name, source.shape):
                    raise ModelError(f"{checkpoint.name}: {problem}")

    def read(self, layer: str, dtype: str) -> NDArray[Any]:
        parts = []
        for source in self.layers[layer]:
            # An overflow becomes infinity, which decoding reports with its remedy.
            with np.errstate(over="ignore"):
                values = self._tensors.read(source.name).astype(dtype, copy=False)
            if source.repeats > 1:
                by_head = values.reshape(self.shape.kv_heads, -1)
                values = by_head.repeat(source.repeats, axis=0)
            parts.append(values.ravel())
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _sources(self, tied: bool) -> Iterator[tuple[str, list[Source]]]:
        shape = self.shape
        hidden, width, inner = shape.hidden, shape.attention_width, shape.intermediate
        prefix = "" if "norm.weight" in self._tensors else "model."

        def source(layer: str, *dimensions: int, repeats: int = 1) -> Source:
            return Source(f"{prefix}{layer}.weight", dimensions, repeats)

        embedding = source("embed_tokens", shape.vocab, hidden)
        head = Source("lm_head.weight", embedding.shape)
        # As in transformers, a tied pair may be saved under either name, or under both.
        if tied and head.name not in self._tensors:
            head = embedding
        if tied and embedding.name not in self._tensors:
            embedding = head
        yield "embed_tokens", [embedding]
        for index in range(shape.layers):
            layer = f"layers.{index}"
            kv_rows, group = shape.kv_heads * shape.head_size, shape.heads // shape.kv_heads
            yield (
                f"{layer}.self_attn.qkv_proj",
                [
                    source(f"{layer}.self_attn.q_proj", width, hidden),
                    source(f"{layer}.self_attn.k_proj", kv_rows, hidden, repeats=group),
                    source(f"{layer}.self_attn.v_proj", kv_rows, hidden, repeats=group),
                ],
            )
            for name, dimensions in {
                "input_layernorm": (hidden,),
                "self_attn.o_proj": (hidden, width),
                "post_attention_layernorm": (hidden,),
                "mlp.gate_proj": (inner, hidden),
                "mlp.up_proj": (inner, hidden),
                "mlp.down_proj": (hidden, inner),
            }.items():
                yield f"{layer}.{name}", [source(f"{layer}.{name}", *dimensions)]
        yield "norm", [source("norm", hidden)]
        yield "lm_head", [head]
