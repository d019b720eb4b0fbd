import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from ...checkpoints import Checkpoint
from ...errors import BackendError, ModelError, OptionError
from ..job import DEFAULT_SLOTS, Job, Loaded
from ..seam import Model
from .model import TorchModel

# Families that are tested to honour a tree's mask and positions. Others, such as those with
# ALiBi or recurrent layers, would give wrong text without any error.
MODEL_TYPES = (
    "gemma",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "opt",
    "phi",
    "qwen2",
    "qwen3",
)


def load(job: Job) -> Loaded:
    device = _device(job)
    configs = [_config(checkpoint) for checkpoint in job.checkpoints]
    limit = _length_limit(configs[0])
    if job.max_length and job.max_length > limit:
        raise OptionError(
            f"max_length is {job.max_length}, but the torch backend serves "
            f"{job.checkpoints[0].name} up to {limit} tokens"
        )
    dtype = "float32" if job.dtype == "auto" and device.type == "cpu" else job.dtype
    slots = job.slots or DEFAULT_SLOTS
    models: list[Model] = []
    for checkpoint, config in zip(job.checkpoints, configs, strict=True):
        try:
            network = _network(checkpoint, config, dtype).to(device)
        except torch.OutOfMemoryError as error:
            raise BackendError(f"{checkpoint.name} does not fit on {device}: {error}") from error
        models.append(TorchModel(checkpoint.name, network, _length_limit(config), slots))
    return Loaded(models, job.max_length or limit, slots)


def _device(job: Job) -> torch.device:
    if job.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if job.device != "cpu" and job.gpu_index >= torch.cuda.device_count():
        raise BackendError(
            f"there is no device {job.device}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPU(s). Use device 'cpu'."
        )
    return torch.device(job.device)


def _config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise ModelError(
            f"{checkpoint.name} has model type {model_type!r}, and flexspec supports "
            f"{', '.join(MODEL_TYPES)}"
        )
    try:
        return AutoConfig.for_model(**copy.deepcopy(checkpoint.config))
    except Exception as error:  # its validators share no base class
        raise ModelError(f"{checkpoint.name}: config.json is not valid: {error}") from error


def _length_limit(config: Any) -> int:
    """How far a tree's mask and positions give what plain decoding does."""
    limits = [config.max_position_embeddings, getattr(config, "sliding_window", None)]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # switches frequencies by the deepest row of a pass
        limits.append(rope.get("original_max_position_embeddings"))
    return int(min(limit for limit in limits if limit))


def _network(checkpoint: Checkpoint, config: Any, dtype: str) -> Any:
    checkpoint.fetch_weights()
    try:
        network, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            generation_config=GenerationConfig(),  # unused, so it need not be read
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
        )
    except Exception as error:  # from safetensors, pickle, torch or transformers
        raise ModelError(f"cannot load the weights of {checkpoint.name}: {error}") from error
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{checkpoint.name}: tensor {missing[0]} is missing from the checkpoint")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise ModelError(
            f"{checkpoint.name}: tensor {name} has shape {tuple(found)}, but config.json implies "
            f"{tuple(expected)}"
        )
    return network.eval()
