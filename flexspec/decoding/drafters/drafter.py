from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...backends.seam import Feeds
from ..request import Request
from ..shape import Shape
from ..tree import Proposal, Tree

# The planner learns how often each of a drafter's first few choices is right.
RANKS = 4


class Timing(NamedTuple):
    rows: int
    seconds: float


@dataclass
class Draft:
    """One drafter's part in one step of one request."""

    request: Request
    slot: int
    tree: Tree
    shape: Shape
    drafter: int
    nodes: set[int] = field(default_factory=set)
    """The nodes of the tree that this drafter proposed."""
    guesses: dict[int, list[int]] = field(default_factory=dict)
    """Its choices to follow a node, best first, whether or not the shape had room for them."""
    hindsight: list[tuple[list[int], int]] = field(default_factory=list)
    """Its choices at earlier positions that it sat out, each with the token that came."""
    cells: dict[int, int] = field(default_factory=dict)
    """The node of its own cache that holds a node of the tree."""

    @property
    def is_measured(self) -> bool:
        return self.request.shape is None

    @property
    def max_depth(self) -> int:
        return self.request.remaining - 1  # a step yields one token more than it accepts

    def wanted(self, place: int) -> int:
        return max(len(self.shape.children[place]), RANKS if self.is_measured else 0)

    def add(self, place: int, node: int, choices: Proposal) -> list[tuple[int, int]]:
        """Fill the places below `place`. Returns each that has places below it, with its node."""
        self.guesses[node] = choices.tokens
        places = self.shape.children[place]
        nodes = self.tree.add(node, Proposal(choices.tokens[: len(places)], choices.drawn_from))
        self.nodes.update(nodes)
        # Scores that are not numbers can name a token twice, and its node grows only once.
        return [
            (place, node)
            for rank, (place, node) in enumerate(zip(places, nodes, strict=False))
            if self.shape.children[place] and nodes.index(node) == rank
        ]


class Drafter:
    """Its limits never limit the target: where it cannot follow the text, it drafts less."""

    is_free = True
    """Drafting takes no pass of a model."""
    pays_for_each_leaf = False
    block_size: int | None = None
    """Of a drafter that fills a whole block in one pass, as it was trained. The root counts."""
    feeds: Feeds = frozenset()
    """What the target's passes have to feed for it."""

    def grow(self, drafts: Sequence[Draft]) -> list[Timing]:
        """Add to each draft's tree, and say what each pass cost."""
        raise NotImplementedError

    def backlog(self, request: Request, slot: int) -> int:
        """Tokens that it has to read before it can draft."""
        return 0

    def read(self, request: Request, slot: int, count: int) -> None:
        """Work off `count` tokens of the backlog."""

    def keep(self, draft: Draft, path: Sequence[int]) -> None:
        """Learn which path of the tree the target accepted."""

    def release(self, slot: int) -> None:
        """Forget the slot's request."""
