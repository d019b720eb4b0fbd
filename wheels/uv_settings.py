"""Where uv looks for packages, from its variables and files."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from .errors import BuildError
from .paths import as_typed, typed_in

_VARIABLES = {
    "index-url": ["UV_DEFAULT_INDEX", "UV_INDEX_URL"],
    "extra-index-url": ["UV_INDEX", "UV_EXTRA_INDEX_URL"],
    "find-links": ["UV_FIND_LINKS"],
    "trusted-host": ["UV_INSECURE_HOST"],
    "no-index": ["UV_NO_INDEX"],
    "offline": ["UV_OFFLINE"],
}


def uv_settings() -> dict[str, list[str]]:
    """Under pip's names, and `offline`."""
    layers = [_from_variables(), *map(_from_file, _files())]
    settings = {name: [word for layer in layers for word in layer[name]] for name in _VARIABLES}
    for name in ("index-url", "no-index", "offline"):
        del settings[name][1:]
    return settings


def is_true(words: list[str]) -> bool:
    return "".join(words).lower() in ("1", "true", "yes", "on")


def _from_variables() -> dict[str, list[str]]:
    def words(variable: str) -> list[str]:
        value = os.environ.get(variable, "")
        if variable == "UV_FIND_LINKS":
            return [part.strip() for part in value.split(",") if part.strip()]
        parts = [value] if value and variable in _VARIABLES["index-url"] else value.split()
        return [re.sub(r"^[\w.-]+=", "", part) for part in parts]  # An index may be NAME=URL.

    return {
        name: [word for variable in variables for word in words(variable)]
        for name, variables in _VARIABLES.items()
    }


def _files() -> list[Path]:
    """The one that counts most is first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [as_typed(chosen)]
    if is_true([os.environ.get("UV_NO_CONFIG", "")]):
        return []
    here = typed_in()
    projects = [
        folder / name for folder in (here, *here.parents) for name in ("uv.toml", "pyproject.toml")
    ]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "uv/uv.toml").expanduser()
    shared = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    levels = [projects, [user], [Path(folder, "uv/uv.toml") for folder in shared]]
    return [file for level in levels if (file := next(filter(_table, level), None))]


def _table(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError:
        return {}
    except ValueError as error:
        if file.name == "pyproject.toml":  # uv passes over these too.
            return {}
        raise BuildError(f"{file} is not TOML in UTF-8 ({error})") from None
    return table.get("tool", {}).get("uv", {}) if file.name == "pyproject.toml" else table


def _from_file(file: Path) -> dict[str, list[str]]:
    table = _table(file)
    table |= table.get("pip", {})
    settings = {name: _words(table.get(name, [])) for name in _VARIABLES}
    settings["trusted-host"] = _words(table.get("allow-insecure-host", []))
    for index in table.get("index", []):
        if not index.get("url"):
            raise BuildError(f"an index in {file} has no url")
        if index.get("format") == "flat":
            settings["find-links"].append(index["url"])
        elif index.get("default"):
            settings["index-url"].insert(0, index["url"])
        elif not index.get("explicit"):
            settings["extra-index-url"].append(index["url"])
    for name in ("index-url", "extra-index-url", "find-links"):
        settings[name] = [
            place if "://" in place else str(file.parent / place) for place in settings[name]
        ]
    return settings


def _words(value: object) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value]))
