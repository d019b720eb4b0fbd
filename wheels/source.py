"""FlexFlow's source: fetched by pin and hash, then patched."""

import configparser
import hashlib
import os
import shutil
import sys
import tarfile
import tomllib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import cache_root, publishing
from .errors import BuildError
from .patching import apply_patches
from .paths import as_typed
from .uv_settings import is_true, uv_settings

CHECKOUT = Path(__file__).resolve().parent.parent
THIRD_PARTY = CHECKOUT / "third_party" / "FlexFlow"
PIN_FILE = THIRD_PARTY / "pin.toml"
_USE_LOCAL = "pass a copy with --config-settings=flexflow_source=PATH"
_PIP_SETTINGS = ("index-url", "extra-index-url", "find-links", "no-index", "trusted-host")


@dataclass(frozen=True)
class Pin:
    version: str
    sha256: str
    unpack: list[str]

    @property
    def file_name(self) -> str:
        return f"flexflow-{self.version}.tar.gz"

    @property
    def cached(self) -> Path:
        return cache_root() / "archives" / self.sha256[:16] / self.file_name

    @property
    def carried(self) -> Path:
        """Its place in our sdist. Inside THIRD_PARTY it would change the engine's cache key."""
        return THIRD_PARTY.parent / self.file_name


def read_pin() -> Pin:
    return Pin(**tomllib.loads(PIN_FILE.read_text("utf-8-sig")))


PIN = read_pin()


def patches(project: Path = CHECKOUT) -> list[Path]:
    return sorted((project / THIRD_PARTY.relative_to(CHECKOUT) / "patches").glob("*.patch"))


def sha256(archive: Path) -> str:
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(archive: Path, fix: str = "Download it again.") -> Path:
    try:
        found = sha256(archive)
    except OSError as error:
        raise BuildError(
            f"cannot read {archive}: {error.strerror}. flexflow_source must name {PIN.file_name}."
        ) from None
    if found != PIN.sha256:
        raise BuildError(
            f"{archive} is not {PIN.file_name}: its sha256 hash is {found}, and the pin is "
            f"{PIN.sha256}. {fix}"
        )
    return archive


def must_download(local: Path | None) -> bool:
    return not (local or PIN.carried.exists() or PIN.cached.parent.is_dir())


def fetch(local: Path | None) -> Path:
    if local:
        return verify(local)
    if PIN.carried.exists():
        return verify(PIN.carried, f"Delete it, or {_USE_LOCAL}.")
    folder = PIN.cached.parent
    if not folder.is_dir():
        try:
            with publishing(folder) as partial:
                download(PIN.version, partial / PIN.file_name, _USE_LOCAL)
                verify(partial / PIN.file_name, f"Check your package index, or {_USE_LOCAL}.")
        except OSError as error:
            raise BuildError(
                f"cannot write to the build cache {cache_root()} ({error.strerror}): set "
                f"FLEXSPEC_BUILD_CACHE to another folder, or {_USE_LOCAL}."
            ) from None
    return verify(PIN.cached, f"Delete {folder} and build again.")


def is_within(name: str, parts: list[str]) -> bool:
    return any(f"{name}/".startswith(f"{part.rstrip('/')}/") for part in parts)


def unpack(archive: Path, parts: list[str]) -> dict[str, bytes]:
    """The files in `parts`, by their path below the archive's root."""
    files = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = member.name.removeprefix("./").partition("/")[2]
                if ".." in name.split("/"):
                    raise tarfile.TarError(f"{member.name} is outside its folder")
                if is_within(name, parts) and (content := tar.extractfile(member)):
                    files[name] = content.read()
    except (OSError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise BuildError(f"{archive} is not a whole .tar.gz archive ({reason}).") from None
    return files


def patched_files(archive: Path, patch_files: list[Path]) -> dict[str, bytes]:
    """The files that the build needs, by their path below the archive's root."""
    files, problems = apply_patches(unpack(archive, PIN.unpack), patch_files)
    if problems:
        raise BuildError("\n".join([f"patches do not fit FlexFlow {PIN.version}.", *problems]))
    return files


def pip_setting(name: str) -> list[str]:
    """A setting's words, as pip would read them from its variables and files."""
    if value := os.environ.get("PIP_" + name.upper().replace("-", "_")):
        return value.split()
    chosen = os.environ.get("PIP_CONFIG_FILE")
    shared = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    user = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    files = [f"{folder}/pip/pip.conf" for folder in shared] + ["/etc/pip.conf", "~/.pip/pip.conf"]
    files += [f"{user}/pip/pip.conf", f"{sys.prefix}/pip.conf", chosen or os.devnull]
    config = configparser.RawConfigParser()
    config.optionxform = lambda key: key.lower().replace("_", "-")  # type: ignore[method-assign,assignment]
    if chosen != os.devnull:
        config.read(map(os.path.expanduser, files))
    return config.get("install", name, fallback=config.get("global", name, fallback="")).split()


def download(version: str, destination: Path, other_way: str) -> None:
    """From the first place that has it. `pip download` would run a setup.py that installs Rust."""
    try:
        places, reasons = _places()
    except ImportError:
        raise BuildError(
            f"the download needs unearth. Run pip install unearth, or {other_way}."
        ) from None
    except (BuildError, configparser.Error, UnicodeError) as error:
        places, reasons = [], [f"the installer's settings cannot be read: {error}"]
    for place in places:
        try:
            return _download_from(place, version, destination)
        except Exception as error:  # unearth's, its HTTP client's and the disk's
            reasons.append(str(error) or type(error).__name__)
    raise BuildError(
        f"cannot download {destination.name}: {'; '.join(dict.fromkeys(reasons))}. "
        f"Check the network and the index, or {other_way}."
    )


def _installer_settings() -> dict[str, list[str]]:
    """Those of the installer that runs us, or the other's if it has none."""

    def pip_settings() -> dict[str, list[str]]:
        return {name: pip_setting(name) for name in _PIP_SETTINGS}

    # uv sets UV for the programs that it starts.
    first, second = (
        (uv_settings, pip_settings) if "UV" in os.environ else (pip_settings, uv_settings)
    )
    return settings if any((settings := first()).values()) else second()


def _places() -> tuple[list[dict[str, list[str]]], list[str]]:
    """A finder's arguments for each place, and why other places are left out."""
    from unearth import PackageFinder

    settings = _installer_settings()
    if certificates := pip_setting("cert"):
        os.environ.setdefault("SSL_CERT_FILE", " ".join(certificates))
    switches = [name for name in ("no-index", "offline") if is_true(settings.get(name, []))]
    default = [each["url"] for each in PackageFinder().sources]
    indexes = (settings["index-url"] or default) + settings["extra-index-url"]
    kinds = {
        "find_links": settings["find-links"],
        "index_urls": [] if "no-index" in switches else indexes,
    }
    places = [
        {kind: [url], "trusted_hosts": settings["trusted-host"]}
        for kind, given in kinds.items()
        for url in map(_url, given)
        if url.startswith("file:") or "offline" not in switches
    ]
    return places, [f"{name} is set" for name in switches]


def _url(place: str) -> str:
    return place if "://" in place or place.startswith("file:") else as_typed(place).as_uri()


def _download_from(place: dict[str, Any], version: str, destination: Path) -> None:
    from unearth import PackageFinder

    finder: Any = PackageFinder(**place, no_binary=["flexflow"], ignore_compatibility=True)
    best = finder.find_best_match(f"flexflow=={version}").best
    if best is None:
        raise LookupError("an index does not list it")
    if best.link.is_file:
        shutil.copyfile(best.link.file_path, destination)
        return
    with finder.session.get_stream(best.link.normalized) as response:
        response.raise_for_status()
        destination.write_bytes(b"".join(response.iter_bytes()))
