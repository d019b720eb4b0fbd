from collections.abc import Sequence


class Tree:
    """Drafts below a root. Parents come before children, and siblings go from best to worst."""

    def __init__(self, root: int) -> None:
        self.tokens = [root]
        self.parents = [-1]
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def add(self, parent: int, token: int) -> None:
        if self._children.setdefault((parent, token), len(self)) == len(self):
            self.tokens.append(token)
            self.parents.append(parent)

    def is_side_branch(self, path: Sequence[int]) -> bool:
        return any(self.parents.index(self.parents[node]) != node for node in path)
