"""The options of `LLM` and `generate`, checked before anything loads."""

import difflib
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from numbers import Integral
from operator import mul
from typing import Any, TypeVar

from .backends.job import KERNELS
from .backends.seam import MAX_TREE_NODES
from .decoding import BlockSettings, CascadeSettings, verifiers
from .decoding.settings import check_budgets, default_budgets
from .errors import OptionError, warn_once

BACKENDS = ("auto", "flexflow", "torch")
DTYPES = ("auto", "float16", "bfloat16", "float32")
MODES = ("auto", "incr", "sequence", "tree", "cascade")
SAMPLERS = ("auto", *verifiers.SAMPLERS)
DEFAULT_TREE = (1, 1, 3, 1, 1, 1, 1, 1)
DEFAULT_GAMMA = 4
NGRAM = "ngram"

_BLOCK_MODES = ("sequence", "auto")
_DTYPE_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_KNOWN_ELSEWHERE = {
    "do_sample": "temperature",
    "stop_strings": "stop",
    "batch_size": "max_batch",
    "tp_size": "tensor_parallel",
    "tp_plan": "tensor_parallel",
}


@dataclass
class LoadOptions:
    model: str
    draft: Sequence[str] = ()
    backend: str = "auto"
    dtype: str = "auto"
    device: str = "auto"
    max_length: int | None = None
    max_batch: int | None = None
    quantization_config: Any = None
    cache_folder: str | None = None
    offload: bool = False
    isolate: bool = False
    max_gpu_memory: int | None = None
    max_host_memory: int | None = None
    graph_upload: bool | None = None
    quantize_draft: bool | None = None
    pack_weights: bool | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    kernels: str | None = None

    def __post_init__(self) -> None:
        self.model = _model_name("model", self.model)
        drafts = self.draft if isinstance(self.draft, list | tuple) else [self.draft]
        self.draft = tuple(_model_name("each draft", each) for each in drafts)
        _require_choice("backend", self.backend, BACKENDS)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        _require_choice("dtype", self.dtype, DTYPES)
        self.device = str(self.device)
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise OptionError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        self._check_kernels()
        if self.max_length is not None:
            self.max_length = _integer("max_length", self.max_length, least=2)
        for name in ("max_batch", "max_gpu_memory", "max_host_memory"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _integer(name, value, least=1))
        for name in ("tensor_parallel", "pipeline_parallel"):
            setattr(self, name, _integer(name, getattr(self, name), least=1))
        _require_switch("offload", self.offload)
        _require_switch("isolate", self.isolate)
        for name in ("graph_upload", "quantize_draft", "pack_weights"):
            if (value := getattr(self, name)) is not None:
                _require_switch(name, value)
        if self.quantize_draft and self.pack_weights is False:
            raise OptionError("quantize_draft is a way to pack weights: drop it, or pack_weights")
        if self.cache_folder is not None:
            self.cache_folder = _path("cache_folder", self.cache_folder, "a folder")
        config = self.quantization_config
        if config is not None and not isinstance(config, dict) and not hasattr(config, "to_dict"):
            raise OptionError(
                "quantization_config must be one of transformers' configs, such as "
                f"BitsAndBytesConfig(load_in_4bit=True), or its dictionary, not {config!r}"
            )

    def _check_kernels(self) -> None:
        if self.kernels in (None, "auto"):
            return
        _require_choice("kernels", self.kernels, KERNELS)
        for option, value in (("backend", "torch"), ("device", "cpu")):
            if getattr(self, option) == value:
                raise OptionError(
                    f"kernels {self.kernels!r} are the engine's, which {option} {value!r} rules "
                    "out: drop one of the two"
                )
        self.backend = "flexflow"  # a fallback to torch would run other kernels than those named

    @property
    def checkpoints(self) -> list[str]:
        """The target, then the drafters that are models."""
        return [self.model, *(name for name in self.draft if name != NGRAM)]


@dataclass(frozen=True)
class Speculation:
    """What runs, once the options meet the drafters."""

    mode: str
    widths: Sequence[int] | None
    """Of each drafter's tree, by depth. None leaves the shape to the planner."""
    sampler: str
    cascade: CascadeSettings | None = None
    block: BlockSettings = field(default_factory=BlockSettings)


@dataclass
class DecodeOptions:
    mode: str = "auto"
    gamma: int | None = None
    tree: Sequence[int] | None = None
    max_new_tokens: int = 128
    temperature: float = 0
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_k: int = 0
    top_p: float = 1
    seed: int | None = None
    sampler: str = "auto"
    stop: Sequence[str] = ()
    reuse_cache: bool = False
    budgets: Sequence[Sequence[int]] | None = None
    lenience: float | None = None
    block_size: int | None = None
    denoise_steps: int | None = None

    def __post_init__(self) -> None:
        _require_choice("mode", self.mode, MODES)
        self.max_new_tokens = _integer("max_new_tokens", self.max_new_tokens, least=0)
        self.stop_token_ids = _integers("stop_token_ids", self.stop_token_ids, least=0)
        self.stop = _stop_strings(self.stop)
        _require_switch("ignore_eos", self.ignore_eos)
        _require_switch("reuse_cache", self.reuse_cache)
        self._check_sampling()
        if self.gamma is not None:
            self.gamma = _integer("gamma", self.gamma, least=1)
            self._claim_mode("gamma", "sequence", drafts=self.gamma)
        if self.tree is not None:
            self.tree = _integers("tree", self.tree, least=1)
            if not self.tree:
                raise OptionError("tree needs at least one width, such as [1, 1, 3]")
            self._claim_mode("tree", "tree", drafts=sum(accumulate(self.tree, mul)))
        self._check_cascade()
        self._check_block()

    def _check_cascade(self) -> None:
        if self.budgets is not None:
            self.budgets = _matrix("budgets", self.budgets)
            check_budgets(self.budgets)
            self._claim_mode("budgets", "cascade")
        if self.lenience is not None:
            if not _is_number(self.lenience) or not 1 <= self.lenience <= sys.float_info.max:
                raise OptionError(
                    f"lenience must be a number from 1 (strict) up, not {self.lenience!r}"
                )
            self.lenience = float(self.lenience)
            self._claim_mode("lenience", "cascade")

    def _check_block(self) -> None:
        for option, least in (("block_size", 2), ("denoise_steps", 1)):
            if (value := getattr(self, option)) is None:
                continue
            setattr(self, option, _integer(option, value, least))
            if self.mode not in _BLOCK_MODES:
                raise OptionError(
                    f"{option} belongs to modes 'sequence' and 'auto', but the mode is "
                    f"{self.mode!r}"
                )
        if (self.block_size or 0) > MAX_TREE_NODES:
            raise OptionError(f"block_size is {self.block_size}, and the limit is {MAX_TREE_NODES}")

    def _check_sampling(self) -> None:
        if not _is_number(self.temperature) or not 0 <= self.temperature <= sys.float_info.max:
            raise OptionError(
                f"temperature must be a number from 0 (greedy) up, not {self.temperature!r}"
            )
        if not _is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise OptionError(f"top_p must be above 0 and at most 1 (off), not {self.top_p!r}")
        self.temperature, self.top_p = float(self.temperature), float(self.top_p)
        self.top_k = _integer("top_k", self.top_k, least=0)
        if self.seed is not None:
            self.seed = _integer("seed", self.seed, least=0)
        _require_choice("sampler", self.sampler, SAMPLERS)

    def _claim_mode(self, option: str, mode: str, drafts: int = 0) -> None:
        if self.mode not in ("auto", mode):
            raise OptionError(f"{option} belongs to mode {mode!r}, but the mode is {self.mode!r}")
        if drafts >= MAX_TREE_NODES:
            raise OptionError(
                f"{option} asks for {drafts} drafts a step, and the limit is {MAX_TREE_NODES - 1}"
            )
        self.mode = mode

    def require_fit(self, draft: Sequence[str]) -> None:
        """What can be checked against the names of the drafts, so that a mistake costs no load."""
        self.speculation(len(draft), is_ngram=[name == NGRAM for name in draft])

    def speculation(
        self,
        drafters: int,
        is_half_precision: bool = False,
        blocks: Sequence[int] | None = None,
        is_ngram: Sequence[bool] = (),
    ) -> Speculation:
        """`blocks` has the block size of each DFlash drafter. It is None until they have loaded."""
        block = self._block(() if not drafters else blocks)
        if self.mode == "incr" or (self.mode == "auto" and not drafters):
            return Speculation("incr", (), "naive")
        if not drafters:
            raise OptionError(f"mode {self.mode!r} needs a drafter: give draft, or use mode 'incr'")
        sampler = "multistep" if self.sampler == "auto" else self.sampler
        if self.mode == "cascade":
            return Speculation("cascade", (), sampler, self._cascade(drafters, is_ngram))
        if self.mode == "auto":
            if self.seed is None:
                return Speculation("auto", None, sampler, block=block)
            if self.sampler == "multistep":
                raise OptionError(
                    "with a seed, sampler 'multistep' needs mode 'sequence' or 'tree': its tokens "
                    "depend on the tree, which mode 'auto' picks by the clock"
                )
            if not is_half_precision:
                sampler = "coupled" if self.sampler == "auto" else sampler
                return Speculation("auto", None, sampler, block=block)
            warn_once(
                "with a seed in half precision, mode 'auto' keeps to the default tree, because "
                "another tree could round a near-tie the other way"
            )
        chain = (1,) * (self.gamma or DEFAULT_GAMMA)
        widths = chain if self.mode == "sequence" else self.tree or DEFAULT_TREE
        drafts = (drafters - len(blocks or ())) * sum(accumulate(widths, mul))
        drafts += sum(block.drafts(trained_size) for trained_size in blocks or ())
        if drafts >= MAX_TREE_NODES:
            sizes = (name for name in ("gamma", "block_size") if getattr(self, name))
            raise OptionError(
                f"{drafters} drafters would make up to {drafts} drafts a step, and the limit is "
                f"{MAX_TREE_NODES - 1}: use a smaller {next(sizes, 'tree')}"
            )
        fixed = "sequence" if len(blocks or ()) == drafters else "tree"
        return Speculation(
            fixed if self.mode == "auto" else self.mode, widths, sampler, None, block
        )

    def _cascade(self, drafters: int, is_ngram: Sequence[bool]) -> CascadeSettings:
        if any(is_ngram[:-1]):
            raise OptionError(
                f"in a cascade {NGRAM!r} must be the last drafter, because it cannot review "
                "drafts: list them from the largest to the cheapest"
            )
        budgets = tuple(map(tuple, self.budgets or default_budgets(drafters)))
        if len(budgets) != drafters:
            raise OptionError(
                f"budgets is {len(budgets)} by {len(budgets)}, but needs a row and a column for "
                f"each drafter, and draft lists {drafters}"
            )
        return CascadeSettings(budgets, self.lenience or 1.0)

    def _block(self, blocks: Sequence[int] | None) -> BlockSettings:
        if blocks and self.mode not in ("incr", *_BLOCK_MODES):
            raise OptionError(
                f"a DFlash drafter works in modes 'sequence' and 'auto', not {self.mode!r}"
            )
        if blocks is not None and not blocks and (self.block_size or self.denoise_steps):
            option = "block_size" if self.block_size else "denoise_steps"
            raise OptionError(f"{option} needs a DFlash checkpoint as draft")
        return BlockSettings(self.block_size, self.denoise_steps or 1, self.gamma)


@dataclass
class ChatOptions(DecodeOptions):
    reuse_cache: bool = True
    thinking: bool | None = None
    template_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thinking is not None:
            _require_switch("thinking", self.thinking)
        given = {} if self.template_options is None else self.template_options
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise OptionError(f"template_options must map names to values, not {given!r}")


Options = TypeVar("Options", bound=LoadOptions | DecodeOptions)


def names_of(kind: type[Options]) -> list[str]:
    return [each.name for each in fields(kind)]


def parse(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """Build options from keywords. None means the default."""
    for name in given:
        if name not in names_of(kind):
            raise OptionError(_why_unknown(name))
    if kind is LoadOptions and given.get("model") is None:
        raise OptionError("model is required: a Hugging Face id or a folder")
    given = {name: value for name, value in given.items() if value is not None}
    options = kind(**given)
    if "temperature" not in given and given.keys() & {"top_k", "top_p"}:
        warn_once("top_k and top_p do nothing without a temperature above 0: decoding is greedy")
    return options


def _why_unknown(name: str) -> str:
    loading, decoding = names_of(LoadOptions), names_of(DecodeOptions)
    if name in loading:
        return f"{name} is an option of LLM(...), not of its generate"
    if name in decoding:
        return f"{name} is an option of generate(...), not of LLM"
    known = loading + names_of(ChatOptions)
    if name in known:
        return f"{name} is an option of LLM.chat(...) only"
    if close := difflib.get_close_matches(_KNOWN_ELSEWHERE.get(name, name), known, n=1):
        return f"unknown option {name!r}; did you mean {close[0]!r}?"
    return f"unknown option {name!r}; the options are {', '.join(known)}"


def _path(option: str, value: object, expected: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise OptionError(f"{option} must be {expected}, not {value!r}")
    return str(os.fspath(value))


def _model_name(option: str, value: object) -> str:
    name = _path(option, value, "one Hugging Face id or folder")
    return f"./{name}" if name == NGRAM and not isinstance(value, str) else name


def _require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def _require_switch(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise OptionError(f"{option} must be True or False, not {value!r}")


def _is_number(value: object) -> bool:
    is_scalar = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    return is_scalar and value is not True


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(each, str) and each for each in strings):
        raise OptionError(f"stop must be text or a list of texts, none empty, not {value!r}")
    return strings


def _integer(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{option} takes whole numbers from {least} up, not {value!r}")
    return int(value)


def _list(option: str, values: object, expected: str) -> Iterable[object]:
    is_scalar = isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0
    if is_scalar or not isinstance(values, Iterable):
        raise OptionError(f"{option} must be a list of {expected}, not {values!r}")
    return values


def _integers(option: str, values: object, least: int) -> tuple[int, ...]:
    return tuple(_integer(option, value, least) for value in _list(option, values, "whole numbers"))


def _matrix(option: str, rows: object) -> tuple[tuple[int, ...], ...]:
    return tuple(_integers(f"each row of {option}", row, 0) for row in _list(option, rows, "rows"))
