"""A model's name is a folder, or else an id on the Hugging Face hub."""

import re
from pathlib import Path

from ..errors import ModelError

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "model*.safetensors*",
    "pytorch_model*.bin*",
)
# The hub's wildcards cross folders, which hold exports and other copies of the model.
_IN_SUBFOLDERS = ["*/*.json", "*/*.bin"]


def local_folder(name: str) -> Path | None:
    """The folder that `name` means, or None if it is a hub id."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.resolve()
        if path.exists():
            raise ModelError(f"{name} is a file: give the folder that holds config.json")
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"cannot open the model folder {name!r}: {error}") from error
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise ModelError(f"the model folder {name} does not exist")
    return None


def fingerprint(name: str, cache_folder: str | None = None) -> object:
    """Changes when `name` comes to mean other files, as when a folder is saved over."""
    folder = local_folder(name)
    if folder is None:
        return name
    files = (file for pattern in _MODEL_FILES for file in folder.glob(pattern))
    stats = {file.name: file.stat() for file in files if file.is_file()}
    return folder, {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def download(name: str, patterns: list[str], snapshot: Path | None = None) -> Path:
    """Fetch the files that match into the hub's cache, from the same commit as `snapshot`."""
    from huggingface_hub import snapshot_download

    revision = snapshot.name if snapshot else None
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS
            )
        )
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = " ".join(lines[:3]) or type(error).__name__
        if snapshot:
            raise ModelError(f"cannot download the files of {name}: {cause}") from error
        raise ModelError(
            f"cannot find the model {name}: there is no such folder, and the Hugging Face hub did "
            f"not supply it. Check the spelling; a gated model needs `hf auth login`. ({cause})"
        ) from error
