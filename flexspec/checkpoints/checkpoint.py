import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .locate import download, fingerprint, local_folder
from .tokenizer import Tokenizer, load_tokenizer

_SMALL_FILES = ["*.json", "merges.txt", "tokenizer.model"]


class Checkpoint:
    """A model's files. Weights are downloaded only when asked for, so that mistakes are cheap."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = local_folder(name)
        self._on_hub = folder is None
        self.folder = folder or download(name, _SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json, so it is not a Hugging Face model")
        self.config = self._read_json("config.json")
        self.eos_token_ids = self._eos_token_ids()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Read on first use, since a drafter's is never needed."""
        return load_tokenizer(self.folder)

    @property
    def context(self) -> int | None:
        """The number of positions, if the config states it."""
        context = self.config.get("max_position_embeddings", self.config.get("n_positions"))
        if context is not None and (not isinstance(context, int) or context < 1):
            raise ModelError(f"{self.name}: config.json gives {context!r} as the context length")
        return context

    @property
    def identity(self) -> object:
        """Equal for checkpoints that hold the same weights."""
        self.fetch_weights()
        return fingerprint(str(self.folder))

    @cached_property
    def safetensors_files(self) -> list[Path]:
        """Empty if the weights come in another format."""
        index = "model.safetensors.index.json"
        names = ["model.safetensors"]
        if (self.folder / index).is_file() and not (self.folder / names[0]).is_file():
            weight_map = self._read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise ModelError(f"{self.name}: {index} has no weight_map")
            names = sorted({str(name) for name in weight_map.values()})
        self._fetch(names)
        files = [self.folder / name for name in names]
        missing = [file.name for file in files if not file.is_file()]
        if missing == ["model.safetensors"]:
            return []
        if missing:
            raise ModelError(f"{self.name}: the weights file {missing[0]} is missing")
        return files

    def fetch_weights(self) -> None:
        if not self.safetensors_files:
            self._fetch(["pytorch_model*.bin"])

    def _fetch(self, patterns: list[str]) -> None:
        if self._on_hub and not all((self.folder / name).is_file() for name in patterns):
            download(self.name, patterns, self.folder)

    def _eos_token_ids(self) -> list[int]:
        # As in transformers, a generation config replaces the model's.
        name = "generation_config.json"
        source = self._read_json(name) if (self.folder / name).is_file() else self.config
        eos = source.get("eos_token_id")
        ids = eos if isinstance(eos, list) else [] if eos is None else [eos]
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"{self.name}: eos_token_id is {eos!r}, not a token id or a list")
        return ids

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.name}: cannot read {name}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.name}: {name} does not hold a JSON object")
        return content
