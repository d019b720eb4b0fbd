from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.seam import Extension, Model, Scores
from ..errors import ModelError
from .drafter import ModelDrafter
from .stopping import Stopping
from .tree import Tree
from .verify import verify_greedy


@dataclass(frozen=True)
class Step:
    tokens: list[int]
    took_side_branch: bool = False


def decode(
    target: Model,
    drafter: ModelDrafter | None,
    prompt: Sequence[int],
    stopping: Stopping,
    slot: int = 0,
) -> Iterator[Step]:
    """The target's greedy continuation, one pass at a time. The first pass is the prompt's."""
    if stopping.reason([]):
        return
    try:
        generated = _picks(target, target.extend_chain(slot, prompt), [0])
        yield Step(list(generated))
        while not stopping.reason(generated):
            # A step yields one token more than it accepts.
            max_depth = stopping.max_new_tokens - len(generated) - 1
            tree = (
                drafter.draft([*prompt, *generated], max_depth) if drafter else Tree(generated[-1])
            )
            scores = target.extend([Extension(slot, tree.tokens, tree.parents)])[0]
            path = verify_greedy(tree, scores.ids[:, 0].tolist())
            target.keep(slot, path)
            if drafter:
                drafter.accept(path)
            tokens = stopping.trim(_picks(target, scores, path))
            generated += tokens
            yield Step(tokens, tree.is_side_branch(path[: len(tokens) + 1]))
    finally:
        target.release(slot)
        if drafter:
            drafter.release()


def _picks(target: Model, scores: Scores, rows: list[int]) -> list[int]:
    if not np.isfinite(scores.logprobs[rows, 0]).all():
        raise ModelError(
            f"{target.name} gave logits that are not finite. If it overflows in half precision, "
            "use dtype 'float32' (on FlexFlow, in a new process). If not, its weights are "
            "damaged."
        )
    picks: list[int] = scores.ids[rows, 0].tolist()
    return picks
