"""Fits a job into the memory that is free, or says what would make it fit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import le

from ...errors import OutOfMemoryError
from ...system.memory import MIB, gpu_budget, require_host_memory
from ..job import DEFAULT_SLOTS, Job
from .layout import Layout

# Of the memory that one slot leaves free, the share that further slots may take unasked.
_SPARE_SHARE = 0.25


@dataclass(frozen=True)
class _Room:
    free_bytes: tuple[int, ...]
    """Of each card."""
    outside_mib: int
    ceiling_mib: int | None

    @property
    def on_cards_mib(self) -> list[int]:
        return [free // MIB - self.outside_mib for free in self.free_bytes]

    @property
    def mib(self) -> list[int]:
        return [min(each, self.ceiling_mib or each) for each in self.on_cards_mib]

    def holds(self, layout: Layout) -> bool:
        return _is_within(layout, self.mib)


def plan(least: Layout, job: Job, *free_bytes: int) -> Layout:
    """Adds slots to a layout that has one, and offloads as few layers as the job's limits allow."""
    room = _Room(free_bytes, least.outside_mib, job.max_gpu_memory)
    shares = (gpu_budget(free, job.max_gpu_memory) // MIB for free in free_bytes)
    budgets = list(map(min, room.mib, shares))
    slots = job.slots or min(DEFAULT_SLOTS, 1 + _spare_slots(least, room))
    layout = replace(least, slots=min(slots, least.most_slots))
    if job.offload and not room.holds(layout):
        layout = _offloading_least(layout, budgets)
    if not room.holds(layout):
        raise OutOfMemoryError(_shortage(layout, room, job.gpu_indices))
    if layout.offloaded_layers:
        require_host_memory(layout.offloaded_bytes, job.max_host_memory)
    # A prompt reads the weights once a pass, so what is left goes to larger passes.
    larger = (replace(layout, rows=rows) for rows in layout.LARGER_PASSES)
    return next((each for each in larger if _is_within(each, budgets)), layout)


def _offloading_least(layout: Layout, budgets: list[int]) -> Layout:
    """Or all the layers of a stage for which nothing is enough."""
    options = [layout.offloading(count) for count in range(1, layout.shapes[0].layers + 1)]
    layout = next((each for each in options if _is_within(each, budgets)), options[-1])
    for stage in range(layout.split.pipeline) if layout.OFFLOADS_BY_STAGE else ():
        cards = slice(stage * layout.split.tensor, (stage + 1) * layout.split.tensor)
        before, after = layout.offloaded[:stage], layout.offloaded[stage + 1 :]
        for count in range(layout.offloaded[stage]):
            fewer = replace(layout, offloaded=(*before, count, *after))
            if all(map(le, fewer.pools_mib[cards], budgets[cards])):
                layout = fewer
                break
    return layout


def _is_within(layout: Layout, limits_mib: Sequence[float]) -> bool:
    return all(map(le, layout.pools_mib, limits_mib))


def _spare_slots(layout: Layout, room: _Room) -> int:
    """How many slots can be added while leaving room for others on the cards."""
    limits = [
        pool + _SPARE_SHARE * (mib - pool)
        for pool, mib in zip(layout.pools_mib, room.mib, strict=True)
    ]
    counts = range(2, DEFAULT_SLOTS + 1)
    return sum(_is_within(replace(layout, slots=slots), limits) for slots in counts)


def _shortage(layout: Layout, room: _Room, gpus: range) -> str:
    pools, is_by_ceiling = layout.pools_mib, _is_within(layout, room.on_cards_mib)
    limits = room.mib if is_by_ceiling else room.on_cards_mib
    card = max(range(len(pools)), key=lambda each: pools[each] - limits[each])
    if is_by_ceiling:
        needed, available = pools[card] * MIB, limits[card] * MIB
        why = "allowed by max_gpu_memory (-ll:fsize)"
    else:
        needed, available = (pools[card] + room.outside_mib) * MIB, room.free_bytes[card]
        why = "free"
    where = f" on cuda:{gpus[card]}" if len(gpus) > 1 else ""
    state = " with every layer offloaded" if layout.offloaded_layers else ""
    remedies = ", or ".join(_remedies(layout, room, is_by_ceiling))
    return (
        f"not enough GPU memory{where}: {needed // MIB} MiB needed, {available // MIB} MiB {why} "
        f"({needed:,} and {available:,} bytes){state}. You can {remedies}."
    )


def _remedies(layout: Layout, room: _Room, is_by_ceiling: bool) -> Iterator[str]:
    """Each that names a value is enough by itself."""
    if is_by_ceiling:
        yield f"raise that ceiling to {layout.pool_mib}"
    for option, field, least in (("max_batch", "slots", 1), ("max_length", "max_length", 16)):
        if (most := _most_that_fits(layout, field, room)) >= least:
            yield f"lower {option} (now {getattr(layout, field)}) to {most}"
    changes = {
        "use dtype 'float16'": replace(layout, dtype="float16"),
        "drop the drafters": replace(layout, shapes=layout.shapes[:1]),
        "set offload=True (-offload)": layout.offloading(layout.shapes[0].layers),
    }
    yield from (change for change, changed in changes.items() if room.holds(changed))
    yield "use more GPUs (tensor_parallel, pipeline_parallel)"
    yield "choose a smaller model"
    if not is_by_ceiling:
        yield "free the GPU of other work"


def _most_that_fits(layout: Layout, field: str, room: _Room) -> int:
    def is_too_much(value: int) -> bool:
        return not room.holds(replace(layout, **{field: value}))  # type: ignore[arg-type]

    return bisect_left(range(1, getattr(layout, field) + 1), True, key=is_too_much)
