from dataclasses import asdict, dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, Self

from .shape import DEFAULT_CONTEXT, Config, Parameter, Shape, Source, positive


@dataclass(frozen=True)
class Llama(Shape):
    FAMILY = "llama"
    PREFIXES = ("model.", "")
    TIED_BY_DEFAULT = False
    UP_MATRICES = 2
    CUTS: ClassVar = {
        **Shape.CUTS,
        "o_proj": (1, "heads"),
        "gate_proj": (0, "inner"),
        "up_proj": (0, "inner"),
        "down_proj": (1, "inner"),
    }

    kv_heads: int
    norm_epsilon: float
    rope_theta: float
    rope_factor: float
    rope_low_frequency: float
    rope_high_frequency: float
    rope_original_context: int
    kv_repeats: int = 1

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.kv_repeats * self.head_size

    def resized(self, layers: int, heads: int, kv_heads: int, inner: int, vocab: int) -> Self:
        others = super().resized(layers, heads, kv_heads, inner, vocab)
        return replace(others, kv_heads=kv_heads, kv_repeats=1)

    def with_kv_repeated(self) -> Self:
        return replace(self, kv_repeats=self.heads // self.kv_heads)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        hidden = positive(config, "hidden_size", int)
        heads = positive(config, "num_attention_heads", int)
        rope = _rope(config)
        scaling = rope if rope["rope_type"] == "llama3" else {}
        context = config.get("max_position_embeddings", DEFAULT_CONTEXT)
        return cls(
            vocab=positive(config, "vocab_size", int),
            hidden=hidden,
            intermediate=positive(config, "intermediate_size", int),
            layers=positive(config, "num_hidden_layers", int),
            heads=heads,
            kv_heads=positive(config, "num_key_value_heads", int, heads),
            head_size=positive(config, "head_dim", int, hidden // heads),
            norm_epsilon=positive(config, "rms_norm_eps", float, 1e-6),
            rope_theta=positive(rope, "rope_theta", float),
            rope_factor=positive(scaling, "factor", float, 1),
            rope_low_frequency=positive(scaling, "low_freq_factor", float, 1),
            rope_high_frequency=positive(scaling, "high_freq_factor", float, 4),
            rope_original_context=positive(
                scaling, "original_max_position_embeddings", int, context
            ),
        )

    def extra_features(self, config: Config) -> dict[str, object]:
        rope = _rope(config)
        activation = config.get("hidden_act", "silu")
        rotated_share = {**config, **rope}.get("partial_rotary_factor")
        return {
            f"{self.heads} heads over {self.kv_heads} key heads": self.heads % self.kv_heads,
            f"activation {activation!r}": activation != "silu",
            f"rope type {rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3"),
            "equal rope frequency factors": self.rope_low_frequency == self.rope_high_frequency,
            "partial rotary embedding": rotated_share not in (None, 1),
            "biases": config.get("attention_bias") or config.get("mlp_bias"),
        }

    def layer_parameters(self, prefix: str) -> list[Parameter]:
        hidden, width, inner = self.hidden, self.attention_width, self.intermediate
        kv_shape = (self.kv_heads * self.head_size, hidden)
        stacked = (
            Source(f"{prefix}self_attn.q_proj.weight", (width, hidden)),
            Source(f"{prefix}self_attn.k_proj.weight", kv_shape, repeats=self.kv_repeats),
            Source(f"{prefix}self_attn.v_proj.weight", kv_shape, repeats=self.kv_repeats),
        )
        shapes = {
            "input_layernorm": (hidden,),
            "self_attn.o_proj": (hidden, width),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        return [
            Parameter(f"{prefix}self_attn.qkv_proj.weight", stacked),
            *(Parameter.copy_of(f"{prefix}{name}.weight", *shapes[name]) for name in shapes),
        ]

    def outer_parameters(self) -> list[Parameter]:
        return [Parameter.copy_of("norm.weight", self.hidden)]

    def for_engine(self, native: ModuleType, half: bool, offloaded_layers: int) -> object:
        sizes = {name: value for name, value in asdict(self).items() if name != "kv_repeats"}
        return native.LlamaShape(half=half, offloaded_layers=offloaded_layers, **sizes)


def _rope(config: Config) -> dict[str, Any]:
    """transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = config.get("rope_theta") or 10000.0
    return {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}
