"""The one engine of this process. Legion starts once and cannot unload a model."""

import atexit
import os
import threading
from dataclasses import asdict, dataclass, replace

from tqdm.auto import tqdm

from ...checkpoints import Checkpoint
from ...errors import BackendError
from ...system import gpus
from ...system.loader import load_engine
from ..job import DEFAULT_SLOTS, Job, Loaded
from ..seam import MAX_TREE_NODES, Model
from .llama import Shape, Weights
from .memory import Limits, most_slots, plan_pool_mib, spare_slots
from .model import EngineModel, Handle

DEFAULT_MAX_LENGTH = 4096
ROWS_PER_PASS = 128


@dataclass
class Resident:
    """A model that has a place in the pool. An interrupted load can be taken up again."""

    name: str
    identity: object
    shape: Shape
    number: int | None = None
    model: Model | None = None


@dataclass(eq=False)
class Engine:
    gpu: int
    dtype: str
    max_length: int
    limits: Limits
    residents: list[Resident]
    process: int


_engine: Engine | None = None
_loading = threading.Lock()


def load(job: Job) -> Loaded:
    weights = [Weights(checkpoint) for checkpoint in job.checkpoints]
    with _loading:
        engine = _engine or _start(job, [each.shape for each in weights])
        models = [
            resident.model or _load_model(engine, resident, checkpoint, tensors)
            for resident, checkpoint, tensors in zip(
                _residents_for(job, engine), job.checkpoints, weights, strict=True
            )
        ]
    max_length = job.max_length or models[0].max_length
    return Loaded(models, max_length, engine.limits.slots, engine.dtype == "float16", engine)


def can_hold(job: Job) -> bool:
    """Whether `load` can serve the job in this process."""
    if _engine is None:
        return True
    try:
        _residents_for(job, _engine)
    except BackendError:
        return False
    return _engine.process == os.getpid()


def _dtype_of(job: Job) -> str:
    return "float16" if job.dtype == "auto" else job.dtype


def _context_of(checkpoint: Checkpoint) -> int:
    return checkpoint.context or 2048  # LlamaConfig's default


def _start(job: Job, shapes: list[Shape]) -> Engine:
    global _engine
    max_length = job.max_length or min(_context_of(job.checkpoints[0]), DEFAULT_MAX_LENGTH)
    dtype, free_bytes = _dtype_of(job), gpus.free_bytes(job.gpu_index)
    limits = Limits(1, cells=max_length + MAX_TREE_NODES, rows=ROWS_PER_PASS)
    slots = job.slots or min(DEFAULT_SLOTS, spare_slots(shapes, limits, dtype, free_bytes) + 1)
    limits = replace(limits, slots=min(slots, most_slots(shapes, limits.cells)))
    pool_mib = plan_pool_mib(shapes, limits, dtype, free_bytes)
    native = load_engine()
    residents = [
        Resident(checkpoint.name, checkpoint.identity, shape)
        for checkpoint, shape in zip(job.checkpoints, shapes, strict=True)
    ]
    process = os.getpid()
    # A forked child has none of Legion's threads to wait for.
    atexit.register(lambda: native.stop() if os.getpid() == process else None)
    # Recorded first, because Ctrl-C during the start is raised only after it.
    _engine = Engine(job.gpu_index, dtype, max_length, limits, residents, process)
    native.start(gpu=job.gpu_index, pool_mib=pool_mib, **asdict(limits))
    return _engine


def _residents_for(job: Job, engine: Engine) -> list[Resident]:
    def refuse(wanted: str) -> BackendError:
        names = " and ".join(resident.name for resident in engine.residents)
        return BackendError(
            f"the FlexFlow engine of this process holds {names} ({engine.dtype}, "
            f"cuda:{engine.gpu}, max_length {engine.max_length}) and cannot take {wanted}. It "
            "starts once and cannot unload a model: use a new process, or backend 'torch'."
        )

    if job.dtype not in ("auto", engine.dtype):
        raise refuse(f"dtype {job.dtype}")
    if job.device != "auto" and job.gpu_index != engine.gpu:
        raise refuse(f"device {job.device}")
    if (job.max_length or 0) > engine.max_length:
        raise refuse(f"max_length {job.max_length}")
    # A model that drafts for itself needs two caches, so each resident serves once.
    free, chosen = list(engine.residents), []
    for checkpoint in job.checkpoints:
        identities = [resident.identity for resident in free]
        if checkpoint.identity not in identities:
            changed = any(resident.name == checkpoint.name for resident in free)
            raise refuse(checkpoint.name + (" with its changed files" if changed else ""))
        chosen.append(free.pop(identities.index(checkpoint.identity)))
    return chosen


def _load_model(
    engine: Engine, resident: Resident, checkpoint: Checkpoint, weights: Weights
) -> Model:
    native = load_engine()
    if resident.number is None:
        shape = {
            name: value for name, value in asdict(resident.shape).items() if name != "kv_heads"
        }
        resident.number = native.add_llama(
            native.LlamaShape(half=engine.dtype == "float16", **shape)
        )
    for layer in tqdm(weights.layers, desc=f"Loading {checkpoint.name}", unit="tensor"):
        native.set_weight(resident.number, layer, weights.read(layer, engine.dtype))
    handle = Handle(native, resident.number, engine.dtype, engine.limits.rows)
    max_length = min(engine.max_length, _context_of(checkpoint))
    # Recorded first, as in _start: preparing twice would allocate the KV cache twice.
    resident.model = EngineModel(
        checkpoint.name, resident.shape.vocab, max_length, engine.limits.slots, handle
    )
    native.prepare(resident.number)
    return resident.model
