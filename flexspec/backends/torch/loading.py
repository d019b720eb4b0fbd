from pathlib import Path
from typing import Any

import torch

from ...errors import BackendError, OptionError
from ..job import DEFAULT_SLOTS, Job, Loaded
from ..seam import Model
from .config import context, family, read_config, windows
from .families import Family
from .network import Network
from .path_model import PathModel
from .quantization import check_quantization
from .readers import CopyingReader, TruncatingReader
from .tree_model import TreeModel
from .weights import load_network


def load(job: Job) -> Loaded:
    device = _device(job)
    plans = []
    for i, checkpoint in enumerate(job.checkpoints):
        config = read_config(checkpoint)
        requested = None if i else job.quantization_config
        plans.append((checkpoint, config, check_quantization(checkpoint.name, config, requested)))
    limit = context(plans[0][1])
    if job.max_length and job.max_length > limit:
        raise OptionError(
            f"max_length is {job.max_length}, but the torch backend serves "
            f"{job.checkpoints[0].name} up to {limit} tokens"
        )
    for checkpoint in job.checkpoints:
        checkpoint.fetch_weights()
    dtype = "float32" if job.dtype == "auto" and device.type == "cpu" else job.dtype
    slots = job.slots or DEFAULT_SLOTS
    networks: dict[tuple[Path, bool], Network] = {}
    models = []
    for checkpoint, config, quantization in plans:
        weights = (checkpoint.folder, quantization is None)
        if weights not in networks:
            networks[weights] = load_network(checkpoint, config, dtype, device, quantization)
        models.append(_model(checkpoint.name, networks[weights], config, slots))
    target = next(iter(networks.values()))
    return Loaded(models, job.max_length or limit, slots, target.dtype != torch.float32)


def _model(name: str, network: Network, config: Any, slots: int) -> Model:
    if family(config) is Family.BY_CELL:
        return PathModel(name, network, context(config), slots, TruncatingReader)
    if family(config) is Family.STATEFUL:
        return PathModel(name, network, context(config), slots, CopyingReader)
    return TreeModel(name, network, context(config), slots, windows(config))


def _device(job: Job) -> torch.device:
    if job.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if job.device != "cpu" and job.gpu_index >= torch.cuda.device_count():
        raise BackendError(
            f"there is no device {job.device}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPU(s). Use device 'cpu'."
        )
    return torch.device(job.device)
