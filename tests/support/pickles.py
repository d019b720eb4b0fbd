"""Checkpoints from before safetensors."""

import json
import shutil

import torch
from safetensors.torch import load_file


def save(content, file, legacy):
    torch.save(content, file, _use_new_zipfile_serialization=not legacy)


def save_pickled(source, folder, legacy=False, shards=1):
    """A copy of a model whose only weights are pytorch_model.bin, or shards of it."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(source / "model.safetensors")
    files = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    if shards == 1:
        files = ["pytorch_model.bin"]
    owners = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        save(
            {name: weights[name] for name in weights if owners[name] == file}, folder / file, legacy
        )
    if shards > 1:
        index = {"metadata": {}, "weight_map": owners}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return folder
