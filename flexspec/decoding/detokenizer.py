from collections.abc import Callable, Sequence
from dataclasses import dataclass

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class Detokenizer:
    """Turns tokens into text one at a time.

    The tokenizers library has such a stream too, but it hides the text that it holds back, in
    which a stop string can end, and a step that is interrupted cannot undo it.
    """

    decode: Decode
    context: tuple[int, ...]
    """Earlier tokens. Decoded without them, a word could lose its leading space."""
    pending: tuple[int, ...] = ()
    unsettled: str = ""
    """The text of `pending`, whose last character lacks some bytes."""

    def add(self, token: int) -> tuple["Detokenizer", str]:
        """The next state, and the text that can no longer change."""
        pending = (*self.pending, token)
        before, after = self.decode(self.context), self.decode(self.context + pending)
        text = after[len(before) :] if after.startswith(before) else self.decode(pending)
        if (text or after).endswith("\N{REPLACEMENT CHARACTER}"):
            return Detokenizer(self.decode, self.context, pending, text), ""
        return Detokenizer(self.decode, pending if text else self.context + pending), text
