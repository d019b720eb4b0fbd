"""Where a checkpoint keeps its chat templates, and the special tokens that they print."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .chat_template import ChatTemplate
from .files import optional_json, read_text
from .old_tokenizers import tokenizer_settings

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_CLASSES_WITHOUT_DEFAULTS = ("PreTrainedTokenizerFast", "TokenizersBackend")


def load_chat_template(
    folder: Path, model: str, token_in_config: Callable[[str], str | None]
) -> ChatTemplate:
    settings = optional_json(folder / "tokenizer_config.json", model)
    sources = _sources(folder, model, settings)
    if not sources:
        raise ModelError(
            f"{model} has no chat template: give it plain text with generate, or use an instruct "
            "model"
        )
    tokens = _special_tokens(tokenizer_settings(folder, model))
    if settings.get("tokenizer_class") not in _CLASSES_WITHOUT_DEFAULTS:
        # Older files, such as GPT-2's, leave these to the defaults of a class in transformers.
        for name in {"bos_token", "eos_token"} - tokens.keys():
            tokens[name] = token_in_config(name)
    return ChatTemplate(
        model, sources, {name: text for name, text in tokens.items() if isinstance(text, str)}
    )


def _sources(folder: Path, model: str, settings: dict[str, Any]) -> dict[str, str]:
    files = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    found: Any = (
        {name: read_text(file, model) for name, file in files.items() if file.is_file()}
        or settings.get("chat_template")
        or optional_json(folder / "chat_template.json", model).get("chat_template")
        or {}
    )
    if isinstance(found, str):
        found = {"default": found}
    elif isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(text, str) for text in found.values()):
        raise ModelError(
            f'{model}: chat_template must be text, or a list of {{"name": ..., "template": ...}}. '
            "Correct it, or save the template as chat_template.jinja."
        )
    return {name: text for name, text in found.items() if text.strip()}


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        tokens |= extra
    return {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in tokens.items()
    }
