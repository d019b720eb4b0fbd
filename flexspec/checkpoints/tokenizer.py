"""Tokenizers, without importing transformers or torch where a tokenizer.json exists."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import tokenizers

from ..errors import ModelError


class Tokenizer:
    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._pipeline = pipeline
        # Left over from training, these would change a prompt silently.
        pipeline.no_truncation()
        pipeline.no_padding()

    def encode(self, text: str) -> list[int]:
        return list(self._pipeline.encode(text).ids)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text that `new` adds. Decoded alone, it could lose its leading space."""
        before, after = self._decode(prompt), self._decode([*prompt, *new])
        return after[len(before) :] if after.startswith(before) else self._decode(new)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._pipeline.decode(list(ids), skip_special_tokens=True))


def load_tokenizer(folder: Path) -> Tokenizer | None:
    file = folder / "tokenizer.json"
    older_files = any((folder / name).is_file() for name in ("vocab.json", "tokenizer.model"))
    try:
        if file.is_file():
            content = file.read_bytes()
            text = content.decode(json.detect_encoding(content))
            return Tokenizer(tokenizers.Tokenizer.from_str(text))
        if older_files and find_spec("transformers"):
            from transformers import AutoTokenizer

            converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return Tokenizer(converted.backend_tokenizer)
    except Exception as error:  # tokenizers raises the bare class
        raise ModelError(f"cannot read the tokenizer in {folder}: {error}") from error
    return None
