"""The options of `LLM` and `generate`, checked before anything loads."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from numbers import Integral
from operator import mul
from typing import Any, TypeVar

from .backends.seam import MAX_TREE_NODES
from .errors import OptionError

BACKENDS = ("auto", "flexflow", "torch")
DTYPES = ("auto", "float16", "bfloat16", "float32")
MODES = ("auto", "incr", "sequence", "tree")
DEFAULT_TREE = (1, 1, 3, 1, 1, 1, 1, 1)
DEFAULT_GAMMA = 4

_DTYPE_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass
class LoadOptions:
    model: str
    draft: str | None = None
    backend: str = "auto"
    dtype: str = "auto"
    device: str = "auto"
    max_length: int | None = None

    def __post_init__(self) -> None:
        self.model = _model_name("model", self.model)
        if self.draft is not None:
            self.draft = _model_name("draft", self.draft)
        _require_choice("backend", self.backend, BACKENDS)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        _require_choice("dtype", self.dtype, DTYPES)
        self.device = str(self.device)
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if self.max_length is not None:
            self.max_length = _integer("max_length", self.max_length, least=2)


@dataclass
class DecodeOptions:
    mode: str = "auto"
    gamma: int | None = None
    tree: Sequence[int] | None = None
    max_new_tokens: int = 128
    temperature: float = 0
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _require_choice("mode", self.mode, MODES)
        self.max_new_tokens = _integer("max_new_tokens", self.max_new_tokens, least=0)
        self.stop_token_ids = _integers("stop_token_ids", self.stop_token_ids, least=0)
        if self.temperature != 0:
            raise OptionError(
                f"temperature must be 0, not {self.temperature!r}: this release decodes greedily"
            )
        if not isinstance(self.ignore_eos, bool):
            raise OptionError(f"ignore_eos must be True or False, not {self.ignore_eos!r}")
        if self.gamma is not None:
            self.gamma = _integer("gamma", self.gamma, least=1)
            self._claim_mode("gamma", "sequence", drafts=self.gamma)
        if self.tree is not None:
            self.tree = _integers("tree", self.tree, least=1)
            if not self.tree:
                raise OptionError("tree needs at least one width, such as [1, 1, 3]")
            self._claim_mode("tree", "tree", drafts=sum(accumulate(self.tree, mul)))

    def _claim_mode(self, option: str, mode: str, drafts: int) -> None:
        if self.mode not in ("auto", mode):
            raise OptionError(f"{option} belongs to mode {mode!r}, but the mode is {self.mode!r}")
        if drafts >= MAX_TREE_NODES:
            raise OptionError(
                f"{option} asks for {drafts} drafts a step, and the limit is {MAX_TREE_NODES - 1}"
            )
        self.mode = mode

    def speculation(self, has_drafter: bool) -> tuple[str, Sequence[int]]:
        """The mode that runs, and the width of its tree at each depth."""
        if self.mode == "incr" or (self.mode == "auto" and not has_drafter):
            return "incr", ()
        if not has_drafter:
            raise OptionError(f"mode {self.mode!r} needs a drafter: give draft, or use mode 'incr'")
        if self.mode == "sequence":
            return "sequence", (1,) * (self.gamma or DEFAULT_GAMMA)
        return "tree", self.tree or DEFAULT_TREE


Options = TypeVar("Options", LoadOptions, DecodeOptions)


def names_of(kind: type[Options]) -> list[str]:
    return [field.name for field in fields(kind)]


def parse(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """Build options from keywords. None means the default."""
    for name in given:
        if name not in names_of(kind):
            raise OptionError(_why_unknown(name))
    if kind is LoadOptions and given.get("model") is None:
        raise OptionError("model is required: a Hugging Face id or a folder")
    return kind(**{name: value for name, value in given.items() if value is not None})


def _why_unknown(name: str) -> str:
    loading, decoding = names_of(LoadOptions), names_of(DecodeOptions)
    if name in loading:
        return f"{name} is an option of LLM(...), not of its generate"
    if name in decoding:
        return f"{name} is an option of generate(...), not of LLM"
    if close := difflib.get_close_matches(name, loading + decoding, n=1):
        return f"unknown option {name!r}; did you mean {close[0]!r}?"
    return f"unknown option {name!r}; the options are {', '.join(loading + decoding)}"


def _model_name(option: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise OptionError(f"{option} must be one Hugging Face id or folder, not {value!r}")
    return str(os.fspath(value))


def _require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def _integer(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{option} takes whole numbers from {least} up, not {value!r}")
    return int(value)


def _integers(option: str, values: object, least: int) -> tuple[int, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise OptionError(f"{option} must be a list of whole numbers, not {values!r}")
    return tuple(_integer(option, value, least) for value in values)
