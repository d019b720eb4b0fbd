"""What stands between a job and the engine. Backend selection and its errors read this list."""

from collections.abc import Iterator

from ...checkpoints import Checkpoint
from ...system import gpus
from ...system.build_record import read_build_record
from ...system.obstacles import USE_TORCH, Obstacle, machine_obstacles
from ..job import Job
from .families import shape_of, unsupported
from .split import Split
from .switches import chosen_kernels

# Upstream's attention kernel keeps one score per cell in 48 KiB of shared memory.
UPSTREAM_MAX_LENGTH = 10240


def obstacles(job: Job) -> Iterator[Obstacle]:
    """Cheapest first. None of the checks needs the weights."""
    for checkpoint in job.checkpoints:
        if checkpoint.is_dflash:
            yield Obstacle(f"it does not support DFlash drafters ({checkpoint.name})", USE_TORCH)
    if job.device == "cpu":
        yield Obstacle("the device is cpu", USE_TORCH)
    yield from machine_obstacles(read_build_record, gpus.query_cuda, job.gpu_indices)
    if job.dtype == "bfloat16":
        yield Obstacle("it has no bfloat16 kernels", "Use dtype 'float16', or backend 'torch'.")
    if job.quantization_config is not None:
        yield Obstacle("it has no kernels for quantised weights", USE_TORCH)
    if (job.max_length or 0) > UPSTREAM_MAX_LENGTH and chosen_kernels() == "upstream":
        yield Obstacle(
            f"with upstream's kernels, its context ends at {UPSTREAM_MAX_LENGTH} tokens",
            "Lower max_length, or unset FLEXSPEC_KERNELS.",
        )
    for checkpoint in job.checkpoints:
        for feature in unsupported(checkpoint.config):
            yield Obstacle(f"it does not support {checkpoint.name} ({feature})", USE_TORCH)
    if Split.of(job).cards > 1:
        yield from _split_obstacles(Split.of(job), job.checkpoints[0])


def _split_obstacles(split: Split, target: Checkpoint) -> Iterator[Obstacle]:
    if unsupported(target.config):
        return
    shape = shape_of(target.config)
    misfits = list(split.misfits(shape))
    if not misfits and chosen_kernels() == "upstream" and shape.intermediate % split.tensor:
        reason = (
            f"upstream's kernels need tensor_parallel={split.tensor} to divide its intermediate "
            f"size, {shape.intermediate}"
        )
        misfits.append((reason, "Unset FLEXSPEC_KERNELS, or use pipeline_parallel."))
    for reason, fix in misfits:
        yield Obstacle(f"{target.name} cannot be split, because {reason}", fix, False)
