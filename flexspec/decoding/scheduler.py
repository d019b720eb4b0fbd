"""Continuous batching, with no thread of its own: whoever waits for a token runs the next step."""

import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from .decoder import Decoder
from .request import Request, Step

# A request this many steps ahead of its reader waits, and gives up its slot if another needs it.
MAX_UNREAD_STEPS = 16


@dataclass(eq=False)
class _Ticket:
    index: int
    request: Request
    decoder: Decoder
    slot: int | None = None
    read: int = 0
    abandoned: bool = False

    @property
    def unread(self) -> int:
        return self.request.step_count - self.read

    @property
    def is_paused(self) -> bool:
        return self.unread >= MAX_UNREAD_STEPS


class Scheduler:
    """Shares a set of cache slots among all calls, from any number of threads."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tickets: dict[_Ticket, None] = {}  # in order of arrival
        self._lock = threading.Lock()
        self._was_cut_short = False

    def run(
        self, decoder: Decoder, requests: Iterable[Request]
    ) -> Generator[tuple[int, Request, Step], None, None]:
        """Every step of every request, with the request's index, as they come."""
        waiting = enumerate(requests)
        mine: list[_Ticket] = []
        try:
            while True:
                # Queueing no more than can run keeps memory flat, and lets other calls in.
                while len(mine) < decoder.max_batch and (arrival := next(waiting, None)):
                    mine.append(_Ticket(*arrival, decoder))
                    self._tickets[mine[-1]] = None
                if not mine:
                    return
                self._wait_for(mine)
                for ticket in list(mine):
                    for step in ticket.request.steps(ticket.read):
                        ticket.read += 1
                        yield ticket.index, ticket.request, step
                        if step.finish_reason:
                            mine.remove(ticket)
                    if ticket.request.error and not ticket.unread and ticket in mine:
                        raise ticket.request.error
        finally:
            # No lock: the garbage collector may close a stream in the middle of a step.
            for ticket in mine:
                ticket.abandoned = True

    def _wait_for(self, tickets: list[_Ticket]) -> None:
        def has_news() -> bool:
            return any(ticket.unread or ticket.request.error for ticket in tickets)

        while not has_news():
            with self._lock:
                if not has_news():
                    self._step()

    def _step(self) -> None:
        if self._was_cut_short:  # by Ctrl-C, which may have left the caches in any state
            for ticket in list(self._tickets):
                self._evict(ticket)
        self._was_cut_short = True
        self._retire()
        self._admit()
        batches: dict[Decoder, dict[int, _Ticket]] = {}
        for ticket in list(self._tickets):
            if ticket.slot is not None and not ticket.is_paused:
                batches.setdefault(ticket.decoder, {})[ticket.slot] = ticket
        for decoder, batch in batches.items():
            try:
                decoder.advance({slot: ticket.request for slot, ticket in batch.items()})
            except Exception as error:
                for ticket in batch.values():
                    ticket.request.error = error
                    self._evict(ticket)
        self._retire()
        self._was_cut_short = False

    def _retire(self) -> None:
        for ticket in list(self._tickets):
            if ticket.abandoned or ticket.request.is_over:
                if not ticket.request.reuses_cache:
                    self._evict(ticket)
                del self._tickets[ticket]

    def _evict(self, ticket: _Ticket) -> None:
        if ticket.slot is not None:
            ticket.decoder.release(ticket.slot)
            ticket.slot = None

    def _admit(self) -> None:
        tickets = list(self._tickets)
        for ticket in tickets:
            if ticket.slot is not None or ticket.is_paused:
                continue
            seated = [each for each in tickets if each.slot is not None]
            siblings = [each for each in seated if each.decoder is ticket.decoder]
            is_at_limit = len(siblings) >= ticket.decoder.max_batch
            if is_at_limit or len(seated) >= self._slots:
                paused = [each for each in (siblings if is_at_limit else seated) if each.is_paused]
                if not paused:
                    continue
                self._evict(paused[0])
            _seat(ticket, set(range(self._slots)) - {each.slot for each in seated})


def _seat(ticket: _Ticket, free: set[int]) -> None:
    """Prefers the slot that holds most of a chat, and else one that holds no other chat."""
    target, request = ticket.decoder.target, ticket.request

    def preference(slot: int) -> tuple[int, int, int]:
        shared = target.shared_prefix(slot, request.text) if request.reuses_cache else 0
        return -shared, target.committed(slot), slot

    slot = min(free, key=preference)
    if not request.reuses_cache:
        ticket.decoder.release(slot)
    ticket.slot = slot
