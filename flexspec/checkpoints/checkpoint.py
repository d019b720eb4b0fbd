from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .chat_files import TEMPLATE_FILES, load_chat_template
from .chat_template import ChatTemplate
from .files import read_json
from .locate import download, fingerprint, local_folder
from .tensors import Tensors
from .tokenizer import Tokenizer, load_tokenizer

_SMALL_FILES = ["*.json", "merges.txt", "tokenizer.model"]
# In other families these names are leftovers from training, which transformers ignores.
_CONTEXT_KEY_OF_FAMILY = {
    "bailing_hybrid": "model_max_length",
    "dbrx": "max_seq_len",
    "kimi_linear": "model_max_length",
    "mpt": "max_seq_len",
    "rwkv": "context_length",
    "whisper": "max_target_positions",
}


class Checkpoint:
    """A model's files. Weights are downloaded only when asked for, so that mistakes are cheap."""

    def __init__(self, name: str, cache_folder: str | None = None) -> None:
        self.name = name
        folder = local_folder(name)
        self._on_hub = folder is None
        self._lacks_templates = False
        self.folder = folder or self._download_small_files()
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{name} has no config.json, so it is not a Hugging Face model")
        self.config = self._read_json("config.json")
        self.eos_token_ids = self._eos_token_ids()

    def __getstate__(self) -> dict[str, Any]:
        """For a child process, which opens the files again."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def open_tensors(self) -> Tensors:
        """The weights under Hugging Face's names, whatever their format."""
        return Tensors(self.safetensors_files)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Read on first use, since a drafter's never encodes or decodes."""
        return load_tokenizer(self.folder)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if self._lacks_templates:
            download(self.name, [*TEMPLATE_FILES.values()], self.folder)
        return load_chat_template(self.folder, self.name, self._token_in_config)

    @property
    def context(self) -> int | None:
        """The number of positions, if the config states it."""
        stated = (
            config[key]
            for config in (self._text_config, self.config)
            for key in (
                "max_position_embeddings",
                _CONTEXT_KEY_OF_FAMILY.get(str(config.get("model_type")), "n_positions"),
            )
            if config.get(key) is not None
        )
        context = next(stated, None)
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

    def _download_small_files(self) -> Path:
        try:
            return download(self.name, [*_SMALL_FILES, *TEMPLATE_FILES.values()])
        except ModelError:
            # Offline, a cache without the chat template still serves everything but chat.
            self._lacks_templates = True
            return download(self.name, _SMALL_FILES)

    def _fetch(self, patterns: list[str]) -> None:
        if self._on_hub and not all((self.folder / name).is_file() for name in patterns):
            download(self.name, patterns, self.folder)

    @property
    def _text_config(self) -> dict[str, Any]:
        """The language model's part of a config that also describes other models."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else {}

    def _setting(self, key: str) -> Any:
        value = self.config.get(key)
        return self._text_config.get(key) if value is None else value

    def _token_in_config(self, name: str) -> str | None:
        token = self._setting(f"{name}_id")
        return self.tokenizer.piece(token) if isinstance(token, int) and self.tokenizer else None

    def _eos_token_ids(self) -> list[int]:
        # As in transformers, a generation config replaces the model's, even if it names no EOS.
        name, key = "generation_config.json", "eos_token_id"
        replaced = (self.folder / name).is_file()
        eos = self._read_json(name).get(key) if replaced else self._setting(key)
        ids = eos if isinstance(eos, list) else [] if eos is None else [eos]
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"{self.name}: eos_token_id is {eos!r}, not a token id or a list")
        return ids

    def _read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name, self.name)
