"""What the parent and the child tell each other. Models go by their place in the job."""

import pickle
import traceback
from collections.abc import Callable
from typing import NamedTuple, Self

from ...errors import BackendError, FlexSpecError
from ...system import itt
from ..job import Job, Loaded
from ..seam import Block, Integers, Work

Loader = Callable[[Job], Loaded]
"""Loads a job in the process that calls it. It must pickle."""


class Load(NamedTuple):
    loader: Loader
    job: Job


class Traits(NamedTuple):
    """Of one loaded model."""

    name: str
    vocab_size: int
    max_length: int
    pays_for_each_leaf: bool
    block: Block | None


class Compaction(NamedTuple):
    """A keep, rewind or release. It gets no answer."""

    model: int
    slot: int
    committed: int
    path: Integers


class Pass(NamedTuple):
    model: int
    works: list[Work]
    top_k: int
    logits: bool


class Answer(NamedTuple):
    value: object


class Notice(NamedTuple):
    """One of flexspec's warnings, ahead of the answer."""

    text: str


class Failure(NamedTuple):
    """An exception in place of the answer."""

    pickled: bytes
    text: str
    trace: str
    is_memory_error: bool

    @classmethod
    def of(cls, error: Exception, is_memory_error: bool = False) -> Self:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        return cls(pickled, str(error), "".join(traceback.format_exception(error)), is_memory_error)

    def exception(self, origin: str = "the child process") -> Exception:
        itt.provide()  # unpickling one of torch's errors imports torch
        try:
            error: Exception = pickle.loads(self.pickled)
        except Exception:  # a class that cannot be imported here, or rebuilt from its arguments
            return BackendError(f"{origin} failed:\n{self.trace}")
        if str(error) != self.text:  # its constructor has formatted the text a second time
            error.args = (self.text,)
        if not isinstance(error, FlexSpecError):
            error.add_note(f"In {origin}:\n{self.trace}")
        return error
