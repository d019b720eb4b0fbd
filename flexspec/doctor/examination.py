from collections.abc import Iterator

from .child import Prober
from .finding import Finding
from .machine import Machine
from .packages import Torch, check_packages
from .room import check_cache, check_disk, check_memory
from .smoke import check_run
from .wheel import check_wheel

# Importing torch from a cold or shared disk takes far longer than asking a driver.
_SLOW_FACTOR = 5


def examine(
    cache_folder: str | None, run: bool, seconds: float, index: str | None = None
) -> Iterator[Finding]:
    """Each finding as soon as it is known. `seconds` is the limit for one probe."""
    probe, slow_probe = Prober(seconds), Prober(_SLOW_FACTOR * seconds)
    is_blocked, machine = False, Machine(probe)
    for finding in _check_install(machine, probe, slow_probe, index):
        is_blocked |= finding.status == "fail"
        yield finding
    cache = check_cache(probe, cache_folder)
    yield check_disk(cache.facts.get("hub_folder"))
    yield cache
    if run and is_blocked:
        yield Finding("run", "fail", "not started", "Mend what fails above.")
    elif run:
        yield from check_run(slow_probe, machine.has_two_served_gpus)


def _check_install(
    machine: Machine, probe: Prober, slow_probe: Prober, index: str | None
) -> Iterator[Finding]:
    yield machine.check_gpu()
    yield machine.check_driver()
    yield machine.check_build()
    yield check_wheel(machine, index)
    yield (libraries := machine.check_libraries())
    yield check_packages(slow_probe)
    # As in backend selection, where the first obstacle decides.
    falls_back = bool(machine.obstacles) and machine.obstacles[0].allows_fallback
    torch = Torch(slow_probe, machine.driver)
    engine_loads = machine.record is not None and libraries.status == "ok"
    yield (torch_finding := torch.check(falls_back, engine_loads))
    yield torch.check_itt()
    runs_on_gpu = not falls_back or bool(torch_finding.facts.get("archs"))
    yield check_memory(probe, machine.driver is not None, runs_on_gpu)
