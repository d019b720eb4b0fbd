"""Prompts as users give them, checked and turned into token ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from .checkpoints import Checkpoint, check_messages
from .errors import ModelError, PromptError

Prompt = str | Sequence[int]
Conversation = list[dict[str, Any]]


def split(prompts: object) -> tuple[list[Prompt], bool]:
    """The prompts in an argument, and whether it was a list of them."""
    prompts = _plain(prompts)
    if isinstance(prompts, list) and any(isinstance(_plain(each), str | list) for each in prompts):
        return [_checked(_plain(each), name(i, True)) for i, each in enumerate(prompts)], True
    return [_checked(prompts, name(0, False))], False


def split_conversations(messages: object) -> tuple[list[Conversation], bool]:
    """The conversations in an argument, and whether it was a list of them."""
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
        labels = (name(index, True, "conversation") for index in range(len(messages)))
        return list(map(check_messages, messages, labels)), True
    return [check_messages(messages, name(0, False, "conversation"))], False


def name(index: int, several: bool, kind: str = "prompt") -> str:
    return f"{kind} {index}" if several else f"the {kind}"


def apply_template(
    conversation: Conversation,
    target: Checkpoint,
    thinking: bool | None,
    options: Mapping[str, Any] | None,
) -> list[int]:
    text = target.chat_template.render(conversation, thinking, options)
    if target.tokenizer is None:
        raise ModelError(f"{target.name} has no tokenizer.json, which a chat needs")
    return target.tokenizer.encode(text, add_special_tokens=False)  # the template adds its own


def encode(
    prompt: Prompt, label: str, target: Checkpoint, vocab: int, max_length: int
) -> list[int]:
    if not isinstance(prompt, str):
        ids = list(prompt)
    elif target.tokenizer is None:
        raise PromptError(f"{target.name} has no tokenizer.json: add one, or give token ids")
    else:
        ids = target.tokenizer.encode(prompt)
    if not ids:
        raise PromptError(f"{label} is empty once tokenized")
    for position, token in enumerate(ids):
        if not 0 <= token < vocab:
            raise PromptError(
                f"{label} has token id {token} at position {position}, outside the vocabulary of "
                f"{target.name} (0 to {vocab - 1})"
            )
    if len(ids) >= max_length:
        context = target.context
        can_grow = context is None or max_length < context
        remedy = ", or raise max_length" if can_grow else ""
        raise PromptError(
            f"{label} has {len(ids)} tokens and does not fit: prompt and output together are "
            f"limited to {max_length}. Shorten it{remedy}."
        )
    return ids


def _plain(value: object) -> object:
    """Arrays, tensors, tuples and ranges as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _checked(prompt: object, label: str) -> Prompt:
    if not isinstance(prompt, str | list):
        raise PromptError(f"{label} must be text or token ids, not {type(prompt).__name__}")
    if not prompt:
        raise PromptError(f"{label} is empty: give some text or at least one token id")
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"{label} is not valid UTF-8 at character {error.start}") from None
        return prompt
    for token in prompt:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise PromptError(f"{label} holds {token!r}, which is not a token id")
    return [int(token) for token in prompt]
