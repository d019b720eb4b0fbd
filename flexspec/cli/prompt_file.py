"""Prompts from a file: a JSON list, a JSON value a line, or else a line of text each."""

import io
import json
import sys
from pathlib import Path

from ..errors import PromptError

_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_FORMATS = (
    "Give a .json list of prompts, a .jsonl file with one a line, or plain text with one a line."
)


def read_prompts(name: str) -> list[object]:
    suffix = Path(name).suffix.lower()
    if suffix in _TABLES:
        raise PromptError(f"{name} is a table. {_FORMATS}")
    text = _read(name)
    lines = [(number, line.rstrip("\n")) for number, line in enumerate(text, 1) if line.strip()]
    if not lines:
        raise PromptError(f"{name} holds no prompts")
    if suffix == ".jsonl":
        return [_prompt(_parse(line, name, n), f"{name}, line {n}") for n, line in lines]
    if suffix != ".json":
        return [line for _, line in lines]
    return _items(text.getvalue(), name)


def read_prompt_list(name: str) -> list[object]:
    """A JSON list, whatever the file is called."""
    text = _read(name).getvalue()
    if not text.strip():
        raise PromptError(f"{name} holds no prompts")
    return _items(text, name)


def _items(text: str, name: str) -> list[object]:
    items = _parse(text, name)
    if not isinstance(items, list) or not items:
        raise PromptError(f'{name} must hold a list of prompts, such as ["Once upon a time"]')
    return [_prompt(item, f"{name}, item {index}") for index, item in enumerate(items)]


def _read(name: str) -> io.StringIO:
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        return io.StringIO(content.decode(json.detect_encoding(content)), newline=None)
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{name}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def _parse(text: str, name: str, first_line: int = 1) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise PromptError(f"{name}, line {line}: this is not JSON ({error.msg})") from None


def _prompt(item: object, place: str) -> object:
    is_ids = isinstance(item, list) and all(isinstance(token, int) for token in item)
    if not item or not (is_ids or isinstance(item, str)):
        raise PromptError(
            f"{place}: a prompt is some text or a list of token ids, not {item!r:.60}"
        )
    return item
