"""The one engine of this process. It starts once and cannot unload a model."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from ...checkpoints import Checkpoint
from ...errors import BackendError, warn_once
from ...system import gpus
from ...system.loader import load_engine, load_nccl
from ...system.memory import announce_offload
from ..job import Job, Loaded, Process
from ..seam import Model
from .layout import Layout
from .memory import plan
from .model import EngineModel, Handle, failure_of
from .path import EnginePath
from .shape import DEFAULT_CONTEXT
from .split import Split
from .switches import Switches
from .tuned_path import TunedPath
from .upstream_path import UpstreamPath
from .weights import Weights

DEFAULT_MAX_LENGTH = 4096


@dataclass
class Resident:
    """A model that has a place in the pool. An interrupted load can be taken up again."""

    name: str
    identity: object
    split: Split = field(default_factory=Split)
    offloaded: tuple[int, ...] = ()
    number: int | None = None
    model: EngineModel | None = None


@dataclass(eq=False)
class Engine:
    path: EnginePath
    switches: Switches
    gpu: int
    max_gpu_memory: int | None
    residents: list[Resident]
    process: int
    has_failed_to_load: bool = False

    @property
    def layout(self) -> Layout:
        return self.path.layout


_engine: Engine | None = None
_loading = threading.Lock()


def load(job: Job) -> Loaded:
    if job.tensor_parallel > 1:
        load_nccl()  # before the weights, which may have to be downloaded
    weights = [Weights(checkpoint) for checkpoint in job.checkpoints]
    with _loading:
        engine = _engine or _start(job, weights)
        layout = engine.layout
        models: list[Model] = [
            resident.model or _load_model(engine, resident, checkpoint, tensors)
            for resident, checkpoint, tensors in zip(
                _residents_for(job, engine), job.checkpoints, weights, strict=True
            )
        ]
    max_length = job.max_length or models[0].max_length
    if max_length < _max_length_of(job):
        warn_once(
            f"max_length is {max_length}, as in the load that started this process's engine. Give "
            "a greater one to run in a child process."
        )
    return Loaded(
        models,
        max_length,
        layout.slots,
        layout.is_half,
        engine,
        dtype=layout.dtype,
        device=f"cuda:{job.gpu_index}",
    )


def can_hold(job: Job) -> bool:
    """Whether `load` can serve the job in this process."""
    if _engine is None:
        return True
    try:
        _residents_for(job, _engine)
    except BackendError:
        return False
    return _engine.process == os.getpid() and not _has_failed()


class EngineProcess(Process):
    def require_usable(self) -> None:
        super().require_usable()
        if _has_failed():
            raise BackendError(
                "the engine of this process has failed: make a new LLM, which runs in a child "
                "process"
            )


def _has_failed() -> bool:
    """Most CUDA errors last as long as the process."""
    if _engine is None:
        return False
    models = (resident.model for resident in _engine.residents)
    return _engine.has_failed_to_load or any(model and model.has_failed for model in models)


def _context_of(checkpoint: Checkpoint) -> int:
    return checkpoint.context or DEFAULT_CONTEXT


def _max_length_of(job: Job) -> int:
    return job.max_length or min(_context_of(job.checkpoints[0]), DEFAULT_MAX_LENGTH)


def _start(job: Job, weights: list[Weights]) -> Engine:
    global _engine
    switches = Switches.read(job.graph_upload)
    path = TunedPath if switches.is_tuned else UpstreamPath
    least = path.LAYOUT(
        tuple(each.shape for each in weights),
        "float16" if job.dtype == "auto" else job.dtype,
        _max_length_of(job),
        split=Split.of(job),
    )
    layout = plan(least, job, *map(gpus.free_bytes, job.gpu_indices))
    target, *drafters = job.checkpoints
    if layout.offloaded_layers:
        layers = layout.shapes[0].layers
        announce_offload(target.name, layout.offloaded_layers, layers, layout.offloaded_bytes)
    native = getattr(load_engine(), switches.kernels)
    residents = [
        Resident(target.name, target.identity, layout.split, layout.offloaded),
        *(Resident(each.name, each.identity) for each in drafters),
    ]
    process = os.getpid()
    # A forked child has none of Legion's threads to wait for.
    atexit.register(lambda: native.stop() if os.getpid() == process else None)
    # Recorded first, because Ctrl-C during the start is raised only after it.
    _engine = Engine(
        path(native, layout), switches, job.gpu_index, job.max_gpu_memory, residents, process
    )
    _engine.path.start(job.gpu_index, switches)
    return _engine


def _residents_for(job: Job, engine: Engine) -> list[Resident]:
    layout = engine.layout

    def refuse(wanted: str) -> BackendError:
        names = " and ".join(resident.name for resident in engine.residents)
        return BackendError(
            f"the FlexFlow engine of this process holds {names} ({layout.dtype}, "
            f"cuda:{engine.gpu}, max_length {layout.max_length}) and cannot take {wanted}. It "
            "starts once and cannot unload a model: use isolate=True."
        )

    if job.dtype not in ("auto", layout.dtype):
        raise refuse(f"dtype {job.dtype}")
    if job.device != "auto" and job.gpu_index != engine.gpu:
        raise refuse(f"device {job.device}")
    if (job.max_length or 0) > layout.max_length:
        raise refuse(f"max_length {job.max_length}")
    if job.max_gpu_memory and job.max_gpu_memory < layout.pool_mib:
        raise refuse(f"max_gpu_memory {job.max_gpu_memory}")
    if job.graph_upload not in (None, engine.switches.graph_upload):
        raise refuse(f"graph_upload={job.graph_upload}")
    # A model that drafts for itself needs two caches, so each resident serves once.
    free, chosen = list(engine.residents), []
    has_same_target = job.checkpoints[0].identity == free[0].identity
    is_split_alike = has_same_target and Split.of(job) == layout.split
    if Split.of(job).cards > 1 and not is_split_alike:
        raise refuse(f"{job.checkpoints[0].name} with {Split.of(job)}")
    is_offloaded_alike = (
        has_same_target and job.offload and job.max_gpu_memory == engine.max_gpu_memory
    )
    if (layout.split.cards > 1 and not is_split_alike) or (
        layout.offloaded_layers and not is_offloaded_alike
    ):
        del free[0]  # it would take other cards, or run slowly, for no reason that the job gives
    for checkpoint in job.checkpoints:
        identities = [resident.identity for resident in free]
        if checkpoint.identity not in identities:
            raise refuse(checkpoint.name)
        chosen.append(free.pop(identities.index(checkpoint.identity)))
    return chosen


@contextmanager
def _reporting_failure(engine: Engine, name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        engine.has_failed_to_load |= isinstance(error, RuntimeError)
        raise failure_of(name, error) from error


def _load_model(
    engine: Engine, resident: Resident, checkpoint: Checkpoint, weights: Weights
) -> EngineModel:
    path, layout, name = engine.path, engine.layout, checkpoint.name
    shape = layout.as_held(weights.shape)
    if resident.number is None:
        with _reporting_failure(engine, name):
            resident.number = path.add(shape, resident.split, resident.offloaded)
    for parameter in tqdm(list(shape.parameters()), desc=f"Loading {name}", unit="tensor"):
        values = weights.read(parameter, layout.dtype)
        with _reporting_failure(engine, name):
            path.set_weight(resident.number, shape, resident.split, parameter, values)
    handle = Handle(path.native, resident.number, layout.dtype, layout.rows)
    max_length = min(layout.max_length, _context_of(checkpoint))
    # Recorded first, as in _start: preparing twice would allocate the KV cache twice.
    resident.model = path.MODEL(name, shape.vocab, max_length, layout.slots, handle)
    path.native.prepare(resident.number)
    return resident.model
