"""Conversations as callers give them, checked and copied into plain data."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from ..errors import PromptError

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def check_messages(messages: object, label: str) -> list[Message]:
    """A copy of one conversation, without the fields that are None."""
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError(
            f"{label} is {reprlib.repr(messages)}: give a list of one or more messages, "
            f"such as [{_EXAMPLE}]"
        )
    return [_check(message, f"{label}: message {i}") for i, message in enumerate(messages)]


def plain_data(value: object) -> Any:
    """A copy made of JSON's types, since a template could call the methods of any other object.

    Raises ValueError with words that follow the value's name.
    """
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, default=_as_dict).encode())
    except UnicodeError as error:
        raise ValueError("is not valid UTF-8: remove its lone surrogates") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"is not JSON data ({error}): use only text, numbers, lists and dicts"
        ) from error


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return dict(value)


def _check(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise PromptError(f"{where} is {reprlib.repr(given)}: give a dict such as {_EXAMPLE}")
    try:
        # A template would print None, where it leaves out a field that is absent.
        message = {key: value for key, value in plain_data(given).items() if value is not None}
    except ValueError as error:
        raise PromptError(f"{where} {error}") from error
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise PromptError(f'{where} needs a "role" such as "system", "user" or "assistant"')
    if isinstance(content, list):
        for part in content:
            if not _is_text_part(part):
                raise PromptError(
                    f"{where} has the part {reprlib.repr(part)}, but only text can be read: "
                    'give each part as {"type": "text", "text": "Hello"}'
                )
    elif content is None:
        if not message.get("tool_calls"):
            raise PromptError(f'{where} has no "content": add its text, as in {_EXAMPLE}')
    elif not isinstance(content, str):
        raise PromptError(
            f'{where} has {reprlib.repr(content)} as its "content": give text, or a list of parts'
        )
    return message


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )
