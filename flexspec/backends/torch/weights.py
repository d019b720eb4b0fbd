"""From a checkpoint to a network on its device, with every tensor accounted for."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from ...checkpoints import Checkpoint
from ...errors import BackendError, ModelError
from .config import attention_implementation
from .network import Network
from .quantization import check_scales, stored_quantization


def load_network(
    checkpoint: Checkpoint, config: Any, dtype: str, device: torch.device, quantization: Any
) -> Network:
    checkpoint.fetch_weights()
    stored = stored_quantization(config)
    options: dict[str, Any] = {}
    if quantization is not None:
        options["quantization_config"] = quantization
    if quantization is not None or stored is not None:
        # Quantised weights cannot be moved afterwards. For others, this would need accelerate.
        options["device_map"] = {"": device}
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            generation_config=GenerationConfig(),  # unused, so it need not be read
            dtype=dtype,
            attn_implementation=attention_implementation(config),
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
            **options,
        )
        if "device_map" not in options:
            module.to(device)
    except torch.OutOfMemoryError as error:
        raise BackendError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    except ImportError as error:  # transformers' message has the pip command
        raise BackendError(f"{checkpoint.name} needs another package: {error}") from error
    except Exception as error:  # from safetensors, pickle, torch or transformers
        raise ModelError(f"cannot load the weights of {checkpoint.name}: {error}") from error
    _check_tensors(checkpoint.name, report)
    check_scales(checkpoint, stored)
    return Network(module.eval())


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
