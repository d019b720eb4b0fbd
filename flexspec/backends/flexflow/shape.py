"""What the engine needs to know of a model: its sizes, and where each of its arrays comes from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from types import ModuleType
from typing import Any, ClassVar, Literal, Self

Config = Mapping[str, Any]
Width = Literal["heads", "kv_heads", "inner", "tokens"]

MAX_LAYERS = 100
DEFAULT_CONTEXT = 2048  # of both families' configs
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
FIRST_STAGE_PREFIX = "embed_"  # of what comes before the layers


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor, named without its prefix. Each head's rows are repeated."""

    name: str
    shape: tuple[int, ...]
    repeats: int = 1

    @property
    def size(self) -> int:
        return prod(self.shape) * self.repeats


@dataclass(frozen=True)
class Parameter:
    """One of the engine's arrays: its sources, stacked by rows."""

    name: str
    sources: tuple[Source, ...]

    @classmethod
    def copy_of(cls, name: str, *shape: int) -> Self:
        return cls(name, (Source(name, shape),))

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    @property
    def is_matrix(self) -> bool:
        return len(self.sources[0].shape) == 2


@dataclass(frozen=True)
class Shape(ABC):
    FAMILY: ClassVar[str]
    PREFIXES: ClassVar[tuple[str, ...]]
    """What checkpoints put before a tensor's name. The head has none."""
    TIED_BY_DEFAULT: ClassVar[bool]
    UP_MATRICES: ClassVar[int]
    """From the hidden size to the intermediate one, in each layer."""
    CUTS: ClassVar[Mapping[str, tuple[int, Width]]] = {
        "embed_tokens": (0, "tokens"),
        "q_proj": (0, "heads"),
        "k_proj": (0, "kv_heads"),
        "v_proj": (0, "kv_heads"),
        "lm_head": (0, "tokens"),
    }
    """The axis along which tensor parallelism cuts a module's tensors, and what it counts."""

    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    head_size: int

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        """Of a token's keys in the cache, and of its values."""
        return self.attention_width

    @property
    def kv_head_count(self) -> int:
        return self.kv_width // self.head_size

    def resized(self, layers: int, heads: int, kv_heads: int, inner: int, vocab: int) -> Self:
        return replace(self, layers=layers, heads=heads, intermediate=inner, vocab=vocab)

    def with_kv_repeated(self) -> Self:
        """With a key and a value head for each query head, as upstream's kernels need."""
        return self

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self:
        """Raises ValueError for a size that is missing or senseless."""

    @abstractmethod
    def extra_features(self, config: Config) -> dict[str, object]:
        """What the family allows and the engine does not, each with whether the model has it."""

    @abstractmethod
    def layer_parameters(self, prefix: str) -> list[Parameter]: ...

    @abstractmethod
    def outer_parameters(self) -> list[Parameter]:
        """Those outside the layers, but for the embedding and the head."""

    @abstractmethod
    def for_engine(self, native: ModuleType, half: bool, offloaded_layers: int) -> object:
        """As the native code takes it."""

    def layer_matrices(self) -> list[int]:
        """Their sizes."""
        return [parameter.size for parameter in self.layer_parameters("") if parameter.is_matrix]

    def parameters(self) -> Iterator[Parameter]:
        yield Parameter.copy_of(EMBEDDING, self.vocab, self.hidden)
        for index in range(self.layers):
            yield from self.layer_parameters(f"layers.{index}.")
        yield from self.outer_parameters()
        yield Parameter.copy_of(HEAD, self.vocab, self.hidden)

    def unsupported(self, config: Config) -> list[str]:
        parameters = [*self.with_kv_repeated().layer_parameters(""), *self.outer_parameters()]
        largest = max(self.vocab * self.hidden, *(each.size for each in parameters))
        features = {
            f"head size {self.head_size}, not 64 or 128": self.head_size not in (64, 128),
            f"hidden size {self.hidden}, not a multiple of 32": self.hidden % 32,
            f"{self.layers} layers, more than {MAX_LAYERS}": self.layers > MAX_LAYERS,
            "a matrix of 2^31 elements or more": largest >= 2**31,
            **self.extra_features(config),
            "quantised weights": config.get("quantization_config"),
        }
        return [feature for feature, present in features.items() if present]


def positive(values: Config, key: str, kind: type, default: float | None = None) -> Any:
    value: Any = default if values.get(key) is None else values[key]
    if type(value) not in (int, kind) or not 0 < value < 2**31:
        raise ValueError(f"{key} is {value!r} in config.json")
    return kind(value)
