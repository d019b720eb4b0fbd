"""The /commands that change a chat's options as it runs."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import OptionError
from .arguments import integers

MAX_NEW_TOKENS = 512
HELP = """\
/mode auto|incr|sequence|tree   /gamma N   /tree 1,1,3
/temperature T   /top-k K   /top-p P   /seed N   /length N
/thinking on|off   /colour on|off (accepted drafts in green)
Any of these takes the value "default".
/system TEXT   /clear   /settings   /help   /quit
End a line with \\ to go on. Start with // to send a leading /. Ctrl-C stops an answer."""


def _switch(text: str) -> bool:
    return {"on": True, "off": False}[text]


# A command's option, how to read its value, and an example of one.
SETTINGS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "mode": ("mode", str, "tree"),
    "gamma": ("gamma", int, "4"),
    "tree": ("tree", integers, "1,1,3"),
    "temperature": ("temperature", float, "0.7"),
    "top-k": ("top_k", int, "50"),
    "top-p": ("top_p", float, "0.9"),
    "seed": ("seed", int, "1"),
    "length": ("max_new_tokens", int, "256"),
    "max-new-tokens": ("max_new_tokens", int, "256"),
    "thinking": ("thinking", _switch, "off"),
    "colour": ("colour", _switch, "on"),
    "color": ("colour", _switch, "on"),
}
_MODE_OF = {"gamma": "sequence", "tree": "tree"}


def changed(settings: Mapping[str, Any], command: str, text: str) -> dict[str, Any]:
    option, read, example = SETTINGS[command]
    if text == "default":
        others = {name: value for name, value in settings.items() if name != option}
        return {"max_new_tokens": MAX_NEW_TOKENS} | others
    try:
        change = {option: read(text)}
    except (ValueError, KeyError, argparse.ArgumentTypeError):
        raise OptionError(f"/{command} needs a value, as in: /{command} {example}") from None
    return {**settings, **change, **({"mode": _MODE_OF[option]} if option in _MODE_OF else {})}


def options_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What to pass to the LLM. A gamma or a tree is remembered while another mode runs."""
    idle = {option for option, mode in _MODE_OF.items() if mode != settings.get("mode")}
    return {name: value for name, value in settings.items() if name not in {"colour", *idle}}
