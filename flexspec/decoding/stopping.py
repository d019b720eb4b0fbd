from collections.abc import Sequence
from dataclasses import dataclass

from ..result import FinishReason


@dataclass(frozen=True)
class Stopping:
    stop_ids: frozenset[int]
    max_new_tokens: int

    def reason(self, generated: Sequence[int]) -> FinishReason | None:
        if generated and generated[-1] in self.stop_ids:
            return "stop"
        return "length" if len(generated) >= self.max_new_tokens else None

    def trim(self, tokens: list[int]) -> list[int]:
        """Cut an accepted run after its first stop id, where plain decoding would have ended."""
        for index, token in enumerate(tokens):
            if token in self.stop_ids:
                return tokens[: index + 1]
        return tokens
