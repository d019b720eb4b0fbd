"""One call of an LLM: from checked options to requests, and from their steps to results."""

from collections.abc import Generator, Sequence
from contextlib import closing

from .checkpoints import Checkpoint
from .decoding import (
    Decoder,
    Distribution,
    Request,
    Scheduler,
    Shape,
    Step,
    Stopping,
    make_verifier,
)
from .errors import OptionError
from .options import DecodeOptions
from .result import Piece, Result, Stats


class Call:
    def __init__(
        self,
        options: DecodeOptions,
        target: Checkpoint,
        decoder: Decoder,
        backend: str,
        max_length: int,
    ) -> None:
        self._options = options
        self._decoder = decoder
        self._backend = backend
        self._max_length = max_length
        self._tokenizer = target.tokenizer
        self._speculation = options.speculation(len(decoder.drafters))
        widths = self._speculation.widths
        self._shape = None if widths is None else Shape.from_widths(widths)
        self._stop_ids = _stop_ids(options, target, decoder.target.vocab_size)

    def pieces(
        self, scheduler: Scheduler, prompts: Sequence[list[int]]
    ) -> Generator[Piece, None, None]:
        requests = (self._request(index, prompt) for index, prompt in enumerate(prompts))
        with closing(scheduler.run(self._decoder, requests)) as steps:
            for index, request, step in steps:
                result = self._result(request, prompts[index]) if step.finish_reason else None
                yield from _pieces(step, index, result)

    def _request(self, index: int, prompt: list[int]) -> Request:
        options = self._options
        verifier = make_verifier(
            self._speculation.sampler,
            self._decoder.target.vocab_size,
            Distribution(options.temperature, options.top_k, options.top_p),
            None if options.seed is None else options.seed + index,
        )
        max_new_tokens = min(options.max_new_tokens, self._max_length - len(prompt))
        return Request(
            prompt,
            verifier,
            Stopping(max_new_tokens, self._stop_ids, tuple(options.stop)),
            self._tokenizer.decode if self._tokenizer else lambda ids: "",
            self._shape,
            options.reuse_cache,
        )

    def _result(self, request: Request, prompt: list[int]) -> Result:
        passes = request.steps()
        counts = [len(step.tokens) for step in passes[1:]]
        ids = [token for step in passes for token in step.tokens]
        seconds = 0.0 if request.started_at is None else passes[-1].ended_at - request.started_at
        return Result(
            text="".join(text for step in passes for text in step.texts),
            token_ids=ids,
            prompt_token_ids=prompt,
            finish_reason=passes[-1].finish_reason or "length",
            backend=self._backend,
            mode=self._speculation.mode,
            stats=Stats(
                steps=len(counts),
                tau=sum(counts) / len(counts) if counts else 1.0,
                tokens_per_step=counts,
                side_branches=sum(step.took_side_branch for step in passes),
                seconds=seconds,
                tokens_per_second=len(ids) / seconds if ids else 0.0,
                cached_tokens=request.cached_tokens,
            ),
        )


def _stop_ids(options: DecodeOptions, target: Checkpoint, vocab: int) -> frozenset[int]:
    for token in options.stop_token_ids:
        if token >= vocab:
            raise OptionError(
                f"stop_token_ids has {token}, outside the vocabulary (0 to {vocab - 1})"
            )
    ids = {*options.stop_token_ids, *(() if options.ignore_eos else target.eos_token_ids)}
    for text in options.stop:
        if target.tokenizer is None:
            raise OptionError(
                f"stop needs a tokenizer, and {target.name} has none: use stop_token_ids"
            )
        # The text leaves special tokens out, so such a string could never match.
        if (special := target.tokenizer.special_id(text)) is not None:
            ids.add(special)
    return frozenset(ids)


def _pieces(step: Step, index: int, result: Result | None) -> list[Piece]:
    """The accepted drafts, then the target's own token."""

    def piece(part: slice, from_draft: bool, result: Result | None) -> Piece:
        return Piece("".join(step.texts[part]), step.tokens[part], from_draft, index, result)

    if step.drafted in (0, len(step.tokens)):
        return [piece(slice(None), step.drafted > 0, result)]
    return [piece(slice(step.drafted), True, None), piece(slice(step.drafted, None), False, result)]
