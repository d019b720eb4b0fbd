"""`LLM` and `generate`: check the options, pick a backend, and wire the rest together."""

import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self, overload

from . import backends, prompts
from .checkpoints import Checkpoint, fingerprint
from .decoding import ModelDrafter, Stopping, decode
from .errors import FlexSpecError, OptionError
from .options import DecodeOptions, LoadOptions, names_of, parse
from .prompts import Prompt
from .result import Result, Stats


class LLM:
    """A target model and an optional drafter, loaded once.

    `model` and `draft` are Hugging Face ids or folders. The other options are `backend`, `dtype`,
    `device` and `max_length`; docs/usage.md describes them.
    """

    def __init__(self, model: Any = None, draft: Any = None, **options: Any) -> None:
        settings = parse(LoadOptions, {"model": model, "draft": draft, **options})
        self._checkpoint = Checkpoint(settings.model)
        self._tokenizer = self._checkpoint.tokenizer
        checkpoints = [self._checkpoint, *([Checkpoint(settings.draft)] if settings.draft else [])]
        context = self._checkpoint.context
        if settings.max_length and context and settings.max_length > context:
            raise OptionError(
                f"max_length is {settings.max_length}, but {settings.model} has only {context} "
                "positions"
            )
        job = backends.Job(checkpoints, settings.dtype, settings.device, settings.max_length)
        self.backend: str = backends.choose(settings.backend, job)
        self._loaded: backends.Loaded | None = backends.load(self.backend, job)
        self.max_length: int = self._loaded.max_length

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompt: Any, **options: Any) -> Result | list[Result]:
        """Continue a prompt (text or token ids), or each of a list of prompts.

        The options are `mode`, `gamma`, `tree`, `max_new_tokens`, `stop_token_ids`, `ignore_eos`
        and `temperature`; docs/usage.md describes them.
        """
        loaded = self._loaded
        if loaded is None:
            raise FlexSpecError("this LLM is closed: make a new one")
        settings = parse(DecodeOptions, options)
        mode, widths = settings.speculation(has_drafter=len(loaded.models) > 1)
        given, several = prompts.split(prompt)
        vocab = loaded.models[0].vocab_size
        for token in settings.stop_token_ids:
            if token >= vocab:
                raise OptionError(
                    f"stop_token_ids has {token}, outside the vocabulary (0 to {vocab - 1})"
                )
        encoded = [
            prompts.encode(each, prompts.name(i, several), self._checkpoint, vocab, self.max_length)
            for i, each in enumerate(given)
        ]
        with loaded.lock:
            results = [self._complete(loaded, ids, settings, mode, widths) for ids in encoded]
        return results if several else results[0]

    def _complete(
        self,
        loaded: backends.Loaded,
        prompt: list[int],
        settings: DecodeOptions,
        mode: str,
        widths: Sequence[int],
    ) -> Result:
        target = loaded.models[0]
        drafter = ModelDrafter(loaded.models[1], widths, target.vocab_size) if widths else None
        eos = () if settings.ignore_eos else self._checkpoint.eos_token_ids
        stopping = Stopping(
            stop_ids=frozenset([*eos, *settings.stop_token_ids]),
            max_new_tokens=min(settings.max_new_tokens, self.max_length - len(prompt)),
        )
        started = time.perf_counter()
        passes = list(decode(target, drafter, prompt, stopping))
        seconds = time.perf_counter() - started

        ids = [token for each in passes for token in each.tokens]
        counts = [len(step.tokens) for step in passes[1:]]
        return Result(
            text=self._tokenizer.continuation(prompt, ids) if self._tokenizer else "",
            token_ids=ids,
            prompt_token_ids=prompt,
            finish_reason=stopping.reason(ids) or "length",
            backend=self.backend,
            mode=mode,
            stats=Stats(
                steps=len(counts),
                tau=sum(counts) / len(counts) if counts else 1.0,
                tokens_per_step=counts,
                side_branches=sum(step.took_side_branch for step in passes),
                seconds=seconds,
                tokens_per_second=len(ids) / seconds if ids else 0.0,
            ),
        )

    def close(self) -> None:
        """Let go of the models. The FlexFlow engine keeps its own until the process ends."""
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


_kept: tuple[object, LLM] | None = None
_kept_lock = threading.Lock()


@overload
def generate(prompt: Prompt, model: Any = None, **options: Any) -> Result: ...
@overload
def generate(prompt: Sequence[Prompt], model: Any = None, **options: Any) -> list[Result]: ...
def generate(prompt: Any, model: Any = None, **options: Any) -> Result | list[Result]:
    """Load `model` and continue `prompt`. Takes the options of `LLM` and of `LLM.generate`.

    The models stay loaded, and the next call reuses them if its loading options are the same.
    """
    loading = {name: options.pop(name) for name in names_of(LoadOptions) if name in options}
    settings = parse(LoadOptions, {"model": model, **loading})
    # Mistakes should not cost a load.
    parse(DecodeOptions, options).speculation(has_drafter=settings.draft is not None)
    prompts.split(prompt)

    global _kept
    key = (settings, [fingerprint(name) for name in (settings.model, settings.draft) if name])
    with _kept_lock:
        if _kept is None or _kept[0] != key:
            _kept = None  # frees the old models first
            _kept = key, LLM(**asdict(settings))
        llm = _kept[1]
    result: Result | list[Result] = llm.generate(prompt, **options)
    return result
