"""Tokenizers from before tokenizer.json, put together as transformers would, without it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from ..errors import warn_once
from .files import optional_json, read_json, read_text
from .sentencepiece_model import SentencePieceModel

Settings = dict[str, Any]

_BYTE_LEVEL_TYPES = ("gpt2", "llama", "opt")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def convert(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    """None for a kind that only transformers knows. `config` is the model's."""
    settings = tokenizer_settings(folder, str(folder))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
    kind, family = str(named).lower().removesuffix("fast"), config.get("model_type")
    has_model = (folder / "tokenizer.model").is_file()
    flags: Settings = {}
    if family == "llama" and has_model and kind in ("", "llamatokenizer"):
        model = SentencePieceModel(folder / "tokenizer.model")
        if kind:
            prefix_space = settings.get("add_prefix_space") is not False
            pipeline = model.as_llama_tokenizer(prefix_space, bool(settings.get("legacy")))
        else:
            pipeline = model.as_trained(bool(settings.get("legacy", True)))
            flags["normalized"] = False  # so that the text after one is normalised by itself
        defaults, controls, needs_bos = model.named_tokens, model.control_tokens, True
    elif family in _BYTE_LEVEL_TYPES and kind in ("", "gpt2tokenizer"):
        pipeline = _byte_level(folder, bool(settings.get("add_prefix_space")))
        defaults, controls, needs_bos = _byte_level_defaults(pipeline, config), [], family == "opt"
    else:
        return None
    # The first LLaMA conversions saved their special tokens as empty text.
    settings |= {role: text for role, text in defaults.items() if not _text(settings.get(role))}
    pipeline.add_tokens(_added_tokens(folder, settings, controls, flags))
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    # LLaMA and OPT were trained with a first token, which sparse files do not ask for.
    settings.setdefault("add_bos_token", needs_bos)
    pipeline.post_processor = _frame(pipeline, settings)
    return pipeline


def tokenizer_settings(folder: Path, model: str) -> Settings:
    settings = optional_json(folder / "tokenizer_config.json", model)
    # As in transformers, the older file counts only beside a config of the older kind.
    if "added_tokens_decoder" not in settings:
        settings |= optional_json(folder / "special_tokens_map.json", model)
    return settings


def _byte_level(folder: Path, prefix_space: bool) -> tokenizers.Tokenizer:
    vocab_file, merges_file = folder / "vocab.json", folder / "merges.txt"
    for file in (vocab_file, merges_file):
        if not file.is_file():
            raise ValueError(f"{file} is missing")
    vocab, merges = read_json(vocab_file, str(folder)), []
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(merges_file, str(folder))), 1):
        if not line or line.startswith("#version"):
            continue
        pair = tuple(line.split(" "))
        if len(pair) != 2 or not all(piece in vocab for piece in (*pair, "".join(pair))):
            raise ValueError(
                f"line {number} of {merges_file} does not join two pieces of vocab.json"
            )
        merges.append(pair)
    if lost := _lost_merge(vocab, merges):
        warn_once(f"{merges_file} seems too short: none of its lines makes the piece {lost!r}")
    pipeline = tokenizers.Tokenizer(models.BPE(vocab, merges))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _lost_merge(vocab: Settings, merges: Iterable[tuple[str, ...]]) -> str | None:
    """A piece that two others would make. The file has no other sign of being cut short."""
    unmade = sorted(vocab.keys() - map("".join, merges))
    return next(
        (
            piece
            for piece in unmade
            if any(piece[:cut] in vocab and piece[cut:] in vocab for cut in range(1, len(piece)))
        ),
        None,
    )


def _byte_level_defaults(pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]) -> Settings:
    if config.get("model_type") != "opt":
        return dict.fromkeys(_ROLES[:3], "<|endoftext|>")
    usual = {"bos_token": "</s>", "eos_token": "</s>", "pad_token": "<pad>"}
    found: Settings = {
        role: text for role, text in usual.items() if pipeline.token_to_id(text) is not None
    }
    for role in usual.keys() - found.keys():
        token = config.get(f"{role}_id")
        if isinstance(token, int) and 0 <= token < pipeline.get_vocab_size():
            found[role] = pipeline.id_to_token(token)
    return found


def _added_tokens(
    folder: Path, settings: Settings, controls: list[str], overrides: Settings
) -> list[AddedToken]:
    """In the order that gives those outside the vocabulary their ids.

    `overrides` are flags for the tokens that are saved with an id.
    """
    keys = [*_ROLES, *(key for key in settings if key.endswith("_token") and key not in _ROLES)]
    named = [settings[key] for key in keys if _text(settings.get(key))]
    for key in _LISTS:
        listed = settings.get(key) or []
        named += listed.values() if isinstance(listed, dict) else listed
    special = {_text(token) for token in named}
    if "added_tokens_decoder" in settings:
        numbered = {int(i): token for i, token in settings["added_tokens_decoder"].items()}
    else:
        ids = optional_json(folder / "added_tokens.json", str(folder))
        numbered = {i: text for text, i in ids.items()}
    tokens: dict[str, AddedToken] = {}
    for saved, forced in [
        *((numbered[i], overrides) for i in sorted(numbered)),
        *((text, {"special": True, "normalized": False}) for text in controls),
        *((token, {}) for token in named),
    ]:
        flags = {f: saved[f] for f in _FLAGS if f in saved} if isinstance(saved, dict) else {}
        flags["special"] = flags.get("special") or _text(saved) in special
        tokens.setdefault(_text(saved), AddedToken(_text(saved), **flags | forced))
    return list(tokens.values())


def _frame(pipeline: tokenizers.Tokenizer, settings: Settings) -> Any:
    """Puts BOS and EOS around a text, where the settings ask for them."""
    ids: dict[str, Any] = {
        role: pipeline.token_to_id(text)
        for role in ("bos", "eos")
        if settings.get(f"add_{role}_token") and (text := _text(settings.get(f"{role}_token")))
    }
    return processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part == "$A" or part in ids],
        special_tokens=[
            {"id": role, "ids": [i], "tokens": [pipeline.id_to_token(i)]} for role, i in ids.items()
        ],
    )


def _text(token: object) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""
