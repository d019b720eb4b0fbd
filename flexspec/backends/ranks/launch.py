"""What torchrun tells each process that it starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ...errors import BackendError
from ...system import itt
from ...system.reinstall import ADD_TORCH


@dataclass(frozen=True)
class Launch:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def launch() -> Launch | None:
    """None unless torchrun started several processes."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    values = [os.environ.get(name, "") for name in names]
    if not all(map(str.isdecimal, values)) or int(values[1]) < 2:
        return None
    return Launch(*map(int, values))


def launchers_store(place: Launch, topic: str) -> Any:
    """A part of the key-value store that all ranks share. A restarted job gets a new one."""
    itt.provide()
    try:
        distributed = import_module("torch.distributed")
    except ImportError as error:
        raise BackendError(f"ranks need torch. Add it with: {ADD_TORCH}") from error
    try:
        shared, _, _ = next(distributed.rendezvous("env://"))
    except (ValueError, RuntimeError) as error:
        raise BackendError(f"rank {place.rank} cannot reach the others: {error}") from error
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return part_of(shared, f"flexspec-{topic}-{attempt}")


def part_of(store: Any, name: str) -> Any:
    return import_module("torch.distributed").PrefixStore(name, store)


@contextmanager
def reaching_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(lost_connection(error)) from error


def lost_connection(error: RuntimeError) -> str:
    cause = str(error).partition("\n")[0]
    return f"the connection between the ranks is lost, as when the first node's job ends: {cause}"
