# Of the time spent decoding plainly, the share that may go on trying a drafter again.
_TRIAL_SHARE = 0.01
# In plain steps. They keep one stall, or a long run of luck, from deciding for long.
_MOST_DEBT = 8
_MOST_CREDIT = 8
# Drafting that pauses this briefly, to time a plain step, has not ended.
_PAUSE = 3


class Ledger:
    """The time that drafting has gained or lost. After a loss, the next trial has to be earned."""

    def __init__(self) -> None:
        self._balance = 0.0
        self._steps_at_rest = 0

    @property
    def allows_drafting(self) -> bool:
        return self._balance >= 0 or self._steps_at_rest < _PAUSE

    def drafted(self, tokens: float, plain_steps: float) -> None:
        """A step yielded `tokens` a request, and took as long as `plain_steps`."""
        self._steps_at_rest = 0
        self._balance = max(-_MOST_DEBT, min(_MOST_CREDIT, self._balance + tokens - plain_steps))

    def rested(self) -> None:
        self._steps_at_rest += 1
        if self._balance < 0:
            self._balance += _TRIAL_SHARE
