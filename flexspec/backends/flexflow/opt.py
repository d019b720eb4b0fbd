from dataclasses import asdict, dataclass
from types import ModuleType
from typing import ClassVar, Self

from .shape import DEFAULT_CONTEXT, Config, Parameter, Shape, Source, positive


@dataclass(frozen=True)
class Opt(Shape):
    FAMILY = "opt"
    PREFIXES = ("model.decoder.", "decoder.")
    TIED_BY_DEFAULT = True
    UP_MATRICES = 1
    CUTS: ClassVar = {
        **Shape.CUTS,
        "out_proj": (1, "heads"),
        "fc1": (0, "inner"),
        "fc2": (1, "inner"),
    }

    positions: int
    position_offset: int = 2
    """The position table starts with rows that no position uses."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        hidden = positive(config, "hidden_size", int)
        heads = positive(config, "num_attention_heads", int)
        return cls(
            vocab=positive(config, "vocab_size", int),
            hidden=hidden,
            intermediate=positive(config, "ffn_dim", int),
            layers=positive(config, "num_hidden_layers", int),
            heads=heads,
            head_size=hidden // heads,
            positions=positive(config, "max_position_embeddings", int, DEFAULT_CONTEXT),
        )

    def extra_features(self, config: Config) -> dict[str, object]:
        activation = config.get("activation_function", "relu")
        return {
            f"hidden size {self.hidden} over {self.heads} heads": self.hidden % self.heads,
            f"activation {activation!r}": activation != "relu",
            "norms after attention": not config.get("do_layer_norm_before", True),
            "projected embeddings": config.get("word_embed_proj_dim") not in (None, self.hidden),
            "no final norm": config.get("_remove_final_layer_norm"),
            "no biases": not config.get("enable_bias", True),
            "norms without weights": not config.get("layer_norm_elementwise_affine", True),
        }

    def layer_parameters(self, prefix: str) -> list[Parameter]:
        hidden, width, inner = self.hidden, self.attention_width, self.intermediate
        stacked = [
            Parameter(
                f"{prefix}self_attn.qkv_proj.{kind}",
                tuple(Source(f"{prefix}self_attn.{part}_proj.{kind}", shape) for part in "qkv"),
            )
            for kind, shape in (("weight", (width, hidden)), ("bias", (width,)))
        ]
        return [
            *_with_bias(f"{prefix}self_attn_layer_norm", hidden),
            *stacked,
            *_with_bias(f"{prefix}self_attn.out_proj", hidden, width),
            *_with_bias(f"{prefix}final_layer_norm", hidden),
            *_with_bias(f"{prefix}fc1", inner, hidden),
            *_with_bias(f"{prefix}fc2", hidden, inner),
        ]

    def outer_parameters(self) -> list[Parameter]:
        rows = self.position_offset + self.positions
        return [
            Parameter.copy_of("embed_positions.weight", rows, self.hidden),
            *_with_bias("final_layer_norm", self.hidden),
        ]

    def for_engine(self, native: ModuleType, half: bool, offloaded_layers: int) -> object:
        return native.OptShape(half=half, offloaded_layers=offloaded_layers, **asdict(self))


def _with_bias(layer: str, *shape: int) -> list[Parameter]:
    return [
        Parameter.copy_of(f"{layer}.weight", *shape),
        Parameter.copy_of(f"{layer}.bias", shape[0]),
    ]
