from collections.abc import Sequence


class Shape:
    """A tree without its tokens. Place 0 is the root, and siblings go from best to worst."""

    def __init__(self, parents: Sequence[int] = ()) -> None:
        """`parents` has an entry for each place after the root."""
        self.children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
        for place, parent in enumerate(parents, start=1):
            self.children[parent].append(place)

    @classmethod
    def from_widths(cls, widths: Sequence[int]) -> "Shape":
        parents: list[int] = []
        level = range(1)
        for width in widths:
            parents += [parent for parent in level for _ in range(width)]
            level = range(level.stop, len(parents) + 1)
        return cls(parents)
