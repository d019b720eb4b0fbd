from collections.abc import Sequence

from .tree import Tree


def verify_greedy(tree: Tree, best: Sequence[int]) -> list[int]:
    """The longest path from the root whose every token is the target's `best` at its parent."""
    path = [0]
    while (child := tree.child(path[-1], best[path[-1]])) is not None:
        path.append(child)
    return path
