"""What keeps the engine from this machine. Backend selection, its errors and doctor read this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .arch import oldest_cuda, runnable_majors, toolkit_majors
from .build_record import BuildRecord, DamagedBuildError, damaged_files
from .gpus import Driver, Gpu, NoGpuError
from .reinstall import reinstall

USE_TORCH = "Use backend 'torch'."
_OLDEST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class Obstacle:
    reason: str
    fix: str
    allows_fallback: bool = True
    topic: str = "job"
    """Or what is at fault on the machine: build, gpu or driver."""


def machine_obstacles(
    read_record: Callable[[], BuildRecord | None], query: Callable[[], Driver], gpu_index: int = 0
) -> Iterator[Obstacle]:
    """The driver is queried only if there is an engine. No code of the engine is loaded."""
    try:
        record = read_record()
    except DamagedBuildError as error:
        yield Obstacle(error.reason, error.fix, False, "build")
        return
    if record is None:
        yield Obstacle("this build has no engine", reinstall(), topic="build")
        return
    try:
        driver = query()
    except NoGpuError as error:
        yield gpu_obstacle(error)
        return
    if gpu_index >= len(driver.gpus):
        reason = f"there is no cuda:{gpu_index}; {len(driver.gpus)} GPU(s) are visible"
        yield Obstacle(reason, "Choose another device.", False, "gpu")
        return
    gpu = driver.gpus[gpu_index]
    if not record.serves(gpu.arch):
        built = ", ".join(f"sm_{arch}" for arch in record.archs)
        reason = f"the engine was built for {built}, but this {gpu.name} is sm_{gpu.arch}"
        yield Obstacle(reason, fix_for_card(gpu, driver, record), False, "build")
    if driver.cuda_major < record.cuda_major:
        reason = f"the engine needs CUDA {record.cuda_major}, but the driver has {driver.cuda}"
        yield Obstacle(reason, fix_for_card(gpu, driver, record), False, "driver")
    for damage in damaged_files(record):
        yield Obstacle(damage.reason, damage.fix, False, "build")


def gpu_obstacle(error: NoGpuError) -> Obstacle:
    if not error.driver_is_broken:
        return Obstacle(str(error), USE_TORCH, topic="gpu")
    fix = "Reboot if the driver was just updated, else reinstall it. Or use backend 'torch'."
    return Obstacle(str(error), fix, False, "driver")


def fix_for_card(gpu: Gpu, driver: Driver, record: BuildRecord | None) -> str:
    """One fix for both the arch and the driver, so that nobody builds twice."""
    built_major = record.cuda_major if record else None
    is_served = record is not None and record.serves(gpu.arch)
    majors = toolkit_majors(gpu.arch)
    if not majors:
        return f"The engine cannot be built for a card this old. {USE_TORCH}"
    runnable = runnable_majors(gpu.arch, (driver.cuda_major, driver.cuda_minor))
    if not runnable:
        major = built_major if built_major in majors else majors[-1]
        needed = _OLDEST_DRIVER[13 if 13 in majors else 12]
        update = f"No build serves sm_{gpu.arch} on this driver. Update it to {needed} or newer."
        return (
            update
            if is_served and major == built_major
            else f"{update} {reinstall([gpu.arch], major)}"
        )
    if runnable[-1] == 13:
        # Left to itself, the build would take a local CUDA 12 toolkit, which may be too old.
        needs_13 = built_major != 12 and oldest_cuda(gpu.arch) > (12, 0)
        return reinstall([gpu.arch], 13 if needs_13 or 12 not in majors else None)
    toolkit = "a local CUDA {}.{} toolkit, or a later 12".format(*oldest_cuda(gpu.arch))
    if is_served and 13 in majors:
        advice = f"Update the driver to {_OLDEST_DRIVER[13]} or newer, or build with {toolkit}."
    else:
        advice = f"The build needs {toolkit}."
    return f"{advice} {reinstall([gpu.arch], 12)}"
