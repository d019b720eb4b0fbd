"""The child process as callers see it: what happens there is shown or raised in their thread."""

import contextlib
import os
import sys
import threading
import weakref
from typing import Any

from ...errors import BackendError, warn_once
from ..job import Process
from .courier import Courier, Ended, Output, Replies
from .messages import Answer, Failure, Notice


class Child(Process):
    def __init__(self) -> None:
        super().__init__()
        self.memory_errors: set[type[Exception]] = set()
        """Those raised so far. To know their classes sooner, we would have to import torch."""
        self._courier = Courier()
        self._stop = weakref.finalize(self, _stop, self._courier, os.getpid())
        self._courier.start()

    def tell(self, message: object) -> None:
        """It goes with the next `ask`."""
        self._courier.send(message)

    def ask(self, message: object) -> Any:
        """After Ctrl-C the child still does the work, and its answer is dropped."""
        super().require_usable()
        replies = Replies()
        self._courier.send(message, replies)
        while True:
            match reply := replies.get():
                case Answer(value):
                    return value
                case Output(text):
                    with contextlib.suppress(AttributeError, OSError, ValueError):  # no stderr
                        sys.stderr.write(text)
                        sys.stderr.flush()
                case Notice(text):
                    warn_once(text)
                case Failure():
                    raise self._exception(reply)
                case Ended(cause):
                    if self._courier.is_stopped and _is_daemon_at_exit():
                        raise SystemExit  # ends the thread without a traceback
                    raise BackendError(
                        f"the child process of this LLM {cause}\nMake a new LLM to load it again."
                    )
                case _:
                    raise reply

    def _exception(self, failure: Failure) -> Exception:
        error = failure.exception()
        if failure.is_memory_error:
            self.memory_errors.add(type(error))
        return error

    def require_usable(self) -> None:
        super().require_usable()
        if self._courier.has_ended:
            self.ask(None)  # raises the cause

    def close(self) -> None:
        self._stop()


def _stop(courier: Courier, owner: int) -> None:
    if os.getpid() == owner:
        courier.stop()


def _is_daemon_at_exit() -> bool:
    return threading.current_thread().daemon and not threading.main_thread().is_alive()
