"""A checkpoint's text files, in whichever Unicode encoding they were saved."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError


def read_text(file: Path, model: str) -> str:
    try:
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ModelError(f"{model}: cannot read {_place(file)}: {error}") from error
    except UnicodeError as error:
        raise ModelError(
            f"{model}: cannot read {_place(file)}: {error}. Save it as UTF-8."
        ) from error


def read_json(file: Path, model: str) -> dict[str, Any]:
    try:
        content = json.loads(read_text(file, model))
    except ValueError as error:
        raise ModelError(f"{model}: cannot read {_place(file)}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{model}: {_place(file)} does not hold a JSON object")
    return content


def _place(file: Path) -> str:
    return f"{file.name} in {file.parent}"


def optional_json(file: Path, model: str) -> dict[str, Any]:
    return read_json(file, model) if file.is_file() else {}
