"""Workers in child processes."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from tqdm import tqdm

from ..backends.isolated import describe_exit
from ..errors import BackendError, OptionError, warn_once
from ..system import gpus
from . import encoding
from .messages import Reply, Request
from .worker import Worker

_EXIT_SECONDS = 5


def devices(count: int, asked: str, cards: int = 1) -> list[str]:
    """The first of each worker's `cards` on this machine. With no GPU, they share the CPU."""
    if count == 1:
        return [asked]
    if asked == "cpu":
        return ["cpu"] * count
    if ":" in asked:
        raise OptionError(
            f"{count} workers cannot share --device {asked}: choose their GPUs with "
            "CUDA_VISIBLE_DEVICES"
        )
    try:
        found = len(gpus.query_cuda().gpus)
    except gpus.NoGpuError as error:
        if error.driver_is_broken or asked == "cuda":
            raise
        warn_once(f"{error}, so the {count} workers share the CPU")
        return ["cpu"] * count
    if found < count * cards:
        share = "a GPU" if cards == 1 else f"{cards} GPUs"
        raise OptionError(
            f"{count} workers need {share} each, and there {'is' if found == 1 else 'are'} "
            f"{found}: start fewer, or use --device cpu"
        )
    return [f"cuda:{index * cards}" for index in range(count)]


class ChildWorker:
    def __init__(self, name: str, device: str, neighbours: int) -> None:
        """`neighbours` workers share this machine's cores, itself included."""
        self.name = name
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device, neighbours))
        self._process.start()
        theirs.close()

    def ask(self, request: Request) -> Reply:
        with suppress(EOFError, OSError):
            self._connection.send_bytes(encoding.dumps(request).encode())
            if self._connection in wait([self._connection, self._process.sentinel]):
                reply: Reply = encoding.loads(self._connection.recv_bytes(), Reply)
                return reply
        self._process.join(_EXIT_SECONDS)
        status = self._process.exitcode
        raise BackendError(
            f"its process {'stopped answering' if status is None else describe_exit(status)}"
        )

    def close(self) -> None:
        """It has nothing to save, so it is killed."""
        self._process.kill()
        self._process.join()


def _serve(connection: Connection, device: str, neighbours: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // neighbours)))
    tqdm.set_lock(threading.RLock())  # its own has a semaphore, which a kill would leak
    worker = Worker(device)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(worker.answer(connection.recv_bytes()))


def _end_with_parent() -> None:
    """A killed run must not leave a GPU busy."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
