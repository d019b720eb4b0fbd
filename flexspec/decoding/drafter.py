from collections.abc import Sequence

from ..backends.seam import Extension, Model
from .tree import Tree


class ModelDrafter:
    """Grows a tree one level a pass, from a smaller model's best tokens. Serves one request.

    Its limits never limit the target: where it cannot follow the text, it drafts nothing.
    """

    def __init__(self, model: Model, widths: Sequence[int], target_vocab: int, slot: int = 0):
        self._model = model
        self._widths = [min(width, model.vocab_size) for width in widths]
        self._target_vocab = target_vocab
        self._slot = slot
        self._committed = 0
        self._scored = 0  # drafts of the current tree that are in the model's cache

    def draft(self, text: Sequence[int], max_depth: int) -> Tree:
        """A tree whose root is the last token of `text`."""
        tree = Tree(text[-1])
        self._scored = 0
        unseen = text[self._committed :]
        depth = min(max_depth, len(self._widths), self._model.max_length - len(text) + 1)
        if depth < 1 or max(unseen) >= self._model.vocab_size:
            return tree

        best = self._model.extend_chain(self._slot, unseen, top_k=self._widths[0]).ids
        self._committed = len(text)
        level = self._add_level(tree, range(1), best.tolist())
        for width in self._widths[1:depth]:
            if not level:
                break
            # The root is committed, so the model numbers the drafts from 0.
            extension = Extension(
                self._slot,
                tokens=tree.tokens[level.start :],
                parents=[parent - 1 for parent in tree.parents[level.start :]],
            )
            best = self._model.extend([extension], top_k=width)[0].ids
            self._scored = len(tree) - 1
            level = self._add_level(tree, level, best.tolist())
        return tree

    def _add_level(self, tree: Tree, parents: range, best: list[list[int]]) -> range:
        first = len(tree)
        for parent, tokens in zip(parents, best, strict=True):
            for token in tokens:
                if token < self._target_vocab:
                    tree.add(parent, token)
        return range(first, len(tree))

    def accept(self, path: Sequence[int]) -> None:
        """Keep what the target accepted of the last tree. A leaf is caught up on next time."""
        kept = [node - 1 for node in path[1:] if node <= self._scored]
        self._model.keep(self._slot, kept)
        self._committed += len(kept)

    def release(self) -> None:
        self._model.release(self._slot)
