from collections.abc import Callable, Sequence
from dataclasses import dataclass

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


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
    """The end of the text of `pending`, where a character lacks some bytes."""
    shown: int = 0
    """The length of the rest of that text."""

    def add(self, token: int) -> tuple["Detokenizer", str]:
        """The next state, and the text that can no longer change."""
        pending = (*self.pending, token)
        before, after = self.decode(self.context), self.decode(self.context + pending)
        text = after[len(before) :] if after.startswith(before) else self.decode(pending)
        if (text or after).endswith(_INCOMPLETE):
            shown = len(text.rstrip(_INCOMPLETE))
            state = Detokenizer(self.decode, self.context, pending, text[shown:], shown)
            return state, text[self.shown : shown]
        context = pending if text else self.context + pending
        return Detokenizer(self.decode, context), text[self.shown :]
