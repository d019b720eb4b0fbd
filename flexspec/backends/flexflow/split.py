"""How a model is spread over cards: into stages of layers, and each layer among a stage's cards."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..job import Job
from .shape import FIRST_STAGE_PREFIX, Parameter, Shape, Width

# Of a matrix's sides. cuBLAS's fastest kernels want it.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Shard:
    """One card's share of a model."""

    whole: Shape
    stage: int
    layers: range
    heads: range
    kv_heads: range
    inner: range
    tokens: range

    @cached_property
    def shape(self) -> Shape:
        sizes = (self.layers, self.heads, self.kv_heads, self.inner, self.tokens)
        return self.whole.resized(*map(len, sizes))

    @property
    def has_head(self) -> bool:
        return self.layers.stop == self.whole.layers

    @cached_property
    def weight_count(self) -> int:
        in_layers = sum(each.size for each in self.shape.layer_parameters(""))
        outer = (each for each in self.shape.parameters() if not each.name.startswith("layers."))
        return len(self.layers) * in_layers + sum(p.size for p in outer if self.own_name(p))

    def own_name(self, parameter: Parameter) -> str | None:
        """Its layers are numbered from 0. None if another stage has the parameter."""
        if not parameter.name.startswith("layers."):
            is_early = parameter.name.startswith(FIRST_STAGE_PREFIX)
            is_here = self.layers.start == 0 if is_early else self.has_head
            return parameter.name if is_here else None
        _, number, rest = parameter.name.split(".", 2)
        if int(number) not in self.layers:
            return None
        return f"layers.{int(number) - self.layers.start}.{rest}"

    def cut(self, parameter: Parameter, values: NDArray[Any]) -> NDArray[Any]:
        """Its share of a flat array of the whole model."""
        if len(self.heads) == self.whole.heads:
            return values
        parts, start = [], 0
        for source in parameter.sources:
            part = values[start : (start := start + source.size)].reshape(-1, *source.shape[1:])
            axis, width = self.whole.CUTS.get(source.name.split(".")[-2], (part.ndim, None))
            # The bias of a matrix that is cut by columns stays whole. It is added after the sum.
            if width and axis < part.ndim:
                part = part[(slice(None),) * axis + (self._span(width),)]
            parts.append(part.ravel())
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _span(self, width: Width) -> slice:
        span: range = getattr(self, width)
        scale = self.whole.head_size if width in ("heads", "kv_heads") else 1
        return slice(span.start * scale, span.stop * scale)


@dataclass(frozen=True)
class Split:
    tensor: int = 1
    pipeline: int = 1

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.tensor_parallel, job.pipeline_parallel)

    @property
    def cards(self) -> int:
        return self.tensor * self.pipeline

    def __str__(self) -> str:
        return f"tensor_parallel={self.tensor} and pipeline_parallel={self.pipeline}"

    def stages(self, layers: int) -> list[range]:
        """The later ones get what is left over, because the first card has the drafters too."""
        even, spare = divmod(layers, self.pipeline)
        ends = (i * even + max(0, i - self.pipeline + spare) for i in range(self.pipeline + 1))
        return [range(*each) for each in pairwise(ends)]

    def shards(self, shape: Shape) -> tuple[Shard, ...]:
        """One for each card, stage by stage."""
        return _shards(self, shape)

    def misfits(self, shape: Shape) -> Iterator[tuple[str, str]]:
        """Why a model cannot be split like this, and what to do."""
        if not _can_share(shape, self.tensor):
            degrees = [str(each) for each in range(1, shape.heads + 1) if _can_share(shape, each)]
            keys = shape.kv_head_count
            grouped = f" and {keys} key heads" if keys != shape.heads else ""
            yield (
                f"tensor_parallel={self.tensor} does not divide its {shape.heads} heads{grouped}",
                f"Choose from {', '.join(degrees)}, or use pipeline_parallel.",
            )
        if self.pipeline > shape.layers:
            yield (
                f"pipeline_parallel={self.pipeline} is more than its {shape.layers} layers",
                "Choose fewer stages.",
            )


def _can_share(shape: Shape, cards: int) -> bool:
    """With more cards than key heads, several hold a copy of each."""
    keys = shape.kv_head_count
    is_even = shape.heads % cards == 0 and (keys % cards == 0 or cards % keys == 0)
    return is_even and cards <= min(shape.intermediate, shape.vocab)


@cache
def _shards(split: Split, shape: Shape) -> tuple[Shard, ...]:
    group = shape.heads // shape.kv_head_count
    shares = (
        _shares(shape.heads, split.tensor, step=1),
        # Equal where they can be, as upstream's kernels need.
        _shares(
            shape.intermediate, split.tensor, _ALIGNMENT if shape.intermediate % split.tensor else 1
        ),
        _shares(shape.vocab, split.tensor, _ALIGNMENT),
    )
    return tuple(
        Shard(
            shape,
            stage,
            layers,
            heads,
            range(heads[0] // group, heads[-1] // group + 1),
            inner,
            tokens,
        )
        for stage, layers in enumerate(split.stages(shape.layers))
        for heads, inner, tokens in zip(*shares, strict=True)
    )


def _shares(total: int, count: int, step: int) -> list[range]:
    step = step if total >= count * step else 1
    starts = [total // step * rank // count * step for rank in range(count)]
    return [range(*each) for each in pairwise([*starts, total])]
