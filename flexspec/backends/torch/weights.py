"""From a checkpoint to a network on its device, with every tensor accounted for."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from ...checkpoints import Checkpoint, MappedTensors, Stored
from ...errors import BackendError, ModelError, OutOfMemoryError
from .config import attention_implementation
from .network import Network
from .quantization import check_scales, stored_quantization

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def load_network(
    checkpoint: Checkpoint,
    config: Any,
    dtype: str,
    device: torch.device,
    quantization: Any,
    split: dict[str, Any] | None = None,
) -> Network:
    """With `split`, the settings of a `DistributedConfig`, this rank's shard of it."""
    stored = stored_quantization(config)
    options: dict[str, Any] = {}
    if split:
        options["distributed_config"] = transformers.DistributedConfig(**split)
    if quantization is not None:
        options["quantization_config"] = quantization
    if quantization is not None or stored is not None:
        # Quantised weights cannot be moved afterwards. For others, this would need accelerate.
        options["device_map"] = {"": device}
    # A quantised pickle holds more than tensors, so it is left to torch's restricted unpickler.
    tensors = checkpoint.open_tensors() if stored is None else None
    try:
        source: Path | None
        loader, source = AutoModelForCausalLM, checkpoint.folder
        if isinstance(tensors, MappedTensors):
            (loader, config), source = _model_class(config), None
            options["state_dict"] = _map_tensors(tensors.stored)
        module, report = loader.from_pretrained(
            source,
            config=config,
            weights_only=True,
            generation_config=GenerationConfig(),  # unused, so it need not be read
            dtype=dtype,
            attn_implementation=attention_implementation(config),
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
            **options,
        )
        if "device_map" not in options and not split:
            module.to(device)
        _align(module)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    except ImportError as error:  # transformers' message has the pip command
        raise BackendError(f"{checkpoint.name} needs another package: {error}") from error
    except Exception as error:  # from safetensors, pickle, torch or transformers
        raise ModelError(f"cannot load the weights of {checkpoint.name}: {error}") from error
    _check_tensors(checkpoint.name, report)
    check_scales(checkpoint, stored)
    return Network(module.eval())


def _model_class(config: Any) -> tuple[Any, Any]:
    """What AutoModelForCausalLM would use. Given no folder, it would ask the hub."""
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_part = model_class.config_class == config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_part else config


def _map_tensors(stored: dict[str, Stored]) -> dict[str, torch.Tensor]:
    """Private views of the files. Unlike Python's maps, torch's keep no file descriptor."""
    files = {
        file: torch.UntypedStorage.from_file(str(file), False, file.stat().st_size)
        for file in {each.file for each in stored.values()}
    }
    tensors = {}
    for name, each in stored.items():
        part = files[each.file][each.offset : each.offset + each.span * each.dtype.itemsize]
        empty = torch.empty(0, dtype=getattr(torch, each.dtype.name))
        tensors[name] = empty.set_(part, 0, each.shape, each.strides or ())
    return tensors


def _align(module: Any) -> None:
    """torch's oldest format starts a tensor at any byte, which its kernels do not expect."""
    for tensor in (*module.parameters(), *module.buffers()):
        if type(tensor) in _PLAIN and tensor.data_ptr() % tensor.element_size():
            tensor.data = tensor.data.clone()


def _check_tensors(name: str, report: dict[str, Any]) -> None:
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name}: tensor {missing[0]} is missing from the checkpoint")
    if mismatched := sorted(report["mismatched_keys"]):
        tensor, found, expected = mismatched[0]
        raise ModelError(
            f"{name}: tensor {tensor} has shape {tuple(found)}, but config.json implies "
            f"{tuple(expected)}"
        )
