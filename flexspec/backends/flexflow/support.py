"""What stands between a job and the engine. Backend selection and its errors read this list."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...system import gpus
from ...system.arch import serves
from ...system.build_record import read_build_record
from ..job import Job
from .families import unsupported

# The attention kernel keeps one score per cell in 48 KiB of shared memory.
MAX_LENGTH = 10240

_USE_TORCH = "Use backend 'torch'."


@dataclass(frozen=True)
class Obstacle:
    reason: str
    fix: str
    allows_fallback: bool = True


def obstacles(job: Job) -> Iterator[Obstacle]:
    """Cheapest first. None of the checks needs the weights."""
    if job.device == "cpu":
        yield Obstacle("the device is cpu", _USE_TORCH)
    yield from _machine_obstacles(job.gpu_index)
    if job.dtype == "bfloat16":
        yield Obstacle("it has no bfloat16 kernels", "Use dtype 'float16', or backend 'torch'.")
    if job.quantization_config is not None:
        yield Obstacle("it has no kernels for quantised weights", _USE_TORCH)
    if (job.max_length or 0) > MAX_LENGTH:
        yield Obstacle(f"its context ends at {MAX_LENGTH} tokens", "Lower max_length.")
    for checkpoint in job.checkpoints:
        for feature in unsupported(checkpoint.config):
            yield Obstacle(f"it does not support {checkpoint.name} ({feature})", _USE_TORCH)


def _reinstall(arch: object) -> str:
    return f"Reinstall from the checkout: pip install . --config-settings=cuda_arch={arch}"


def _machine_obstacles(gpu_index: int) -> Iterator[Obstacle]:
    record = read_build_record()
    if record is None:
        yield Obstacle("this build has no engine", _reinstall("<your card's, such as 89>"))
        return
    try:
        driver = gpus.query_cuda()
    except gpus.NoGpuError as error:
        yield Obstacle(str(error), _USE_TORCH, allows_fallback=not error.driver_is_broken)
        return
    if gpu_index >= len(driver.gpus):
        reason = f"there is no cuda:{gpu_index}; {len(driver.gpus)} GPU(s) are visible"
        yield Obstacle(reason, "Choose another device.", allows_fallback=False)
        return
    gpu = driver.gpus[gpu_index]
    if not any(serves(built, gpu.arch) for built in record.archs):
        built = ", ".join(f"sm_{arch}" for arch in record.archs)
        reason = f"the engine was built for {built}, but this {gpu.name} is sm_{gpu.arch}"
        yield Obstacle(reason, _reinstall(gpu.arch), allows_fallback=False)
    if driver.cuda_major < record.cuda_major:
        yield Obstacle(
            f"the engine needs CUDA {record.cuda_major}, but the driver has {driver.cuda_major}",
            f"{_reinstall(gpu.arch)} --config-settings=cuda={driver.cuda_major}",
            allows_fallback=False,
        )
