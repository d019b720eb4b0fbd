from importlib.util import find_spec

from ..errors import BackendError, warn_once
from ..system import itt
from . import flexflow
from .job import Job, Loaded

# Naming the packages works wherever flexspec itself was installed from.
ADD_TORCH = "pip install torch 'transformers>=5'"


def choose(requested: str, job: Job) -> str:
    """The backend that runs `job`. A broken engine is an error, never a quiet slow run."""
    reason = ""
    if requested != "torch":
        obstacle = next(flexflow.obstacles(job), None)
        if obstacle is None:
            return "flexflow"
        if requested == "flexflow" or not obstacle.allows_fallback:
            raise BackendError(f"FlexFlow cannot run: {obstacle.reason}. {obstacle.fix}")
        reason = obstacle.reason
    if not (find_spec("torch") and find_spec("transformers")):
        because = f"FlexFlow cannot run: {reason}. " if reason else ""
        raise BackendError(f"{because}The torch backend is not installed. Add it with: {ADD_TORCH}")
    if reason and job.device != "cpu":
        warn_once(f"using the torch backend, because {reason}")
    return "torch"


def load(backend: str, job: Job) -> Loaded:
    if backend == "flexflow":
        return flexflow.load(job)
    itt.provide()
    try:
        from . import torch
    except (ImportError, OSError) as error:
        raise BackendError(
            f"torch or transformers failed to import: {error}. Reinstall them: {ADD_TORCH}"
        ) from error
    return torch.load(job)
