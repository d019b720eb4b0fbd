"""The devices that a job asks for, and their free memory."""

import torch

from ...errors import BackendError
from ..job import Job


def first_device(job: Job) -> torch.device:
    """The drafters' device, and the target's unless it is spread."""
    if job.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if job.device != "cpu" and job.gpu_index >= torch.cuda.device_count():
        raise BackendError(f"there is no device {job.device}: {gpus_seen()}. Use device 'cpu'.")
    return torch.device(job.device)


def cards_from(first: torch.device) -> list[torch.device]:
    if first.type == "cpu":
        return []
    start = torch.cuda.current_device() if first.index is None else first.index
    return [torch.device("cuda", index) for index in range(start, torch.cuda.device_count())]


def gpus_seen() -> str:
    return f"torch {torch.__version__} sees {torch.cuda.device_count()} GPU(s)"


def free_bytes(device: torch.device) -> int | None:
    """None on the CPU, where the weights are in host memory whatever the options."""
    if device.type == "cpu":
        return None
    torch.cuda.empty_cache()  # what closed models held
    return torch.cuda.mem_get_info(device.index)[0]
