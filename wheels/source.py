"""FlexFlow's source: fetched by pin and hash, then patched."""

import configparser
import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import cache_root, publishing, read_tree, write_tree
from .errors import BuildError

CHECKOUT = Path(__file__).resolve().parent.parent
THIRD_PARTY = CHECKOUT / "third_party" / "FlexFlow"
_USE_LOCAL = "pass a copy with --config-settings=flexflow_source=PATH"


@dataclass(frozen=True)
class Pin:
    version: str
    sha256: str
    unpack: list[str]

    @property
    def file_name(self) -> str:
        return f"flexflow-{self.version}.tar.gz"


PIN = Pin(**tomllib.loads((THIRD_PARTY / "pin.toml").read_text()))


def patches(project: Path = CHECKOUT) -> list[Path]:
    return sorted((project / THIRD_PARTY.relative_to(CHECKOUT) / "patches").glob("*.patch"))


def verify(archive: Path, fix: str = "Download it again.") -> Path:
    try:
        with archive.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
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


def fetch(local: Path | None) -> Path:
    if local:
        return verify(local)
    folder = cache_root() / "archives" / PIN.sha256[:16]
    if not folder.is_dir():
        with publishing(folder) as partial:
            _download(partial / PIN.file_name)
            verify(partial / PIN.file_name, f"Check your package index, or {_USE_LOCAL}.")
    return verify(folder / PIN.file_name, f"Delete {folder} and build again.")


def patched_files(archive: Path, patch_files: list[Path]) -> dict[str, bytes]:
    """The files that the build needs, by their path below the archive's root."""
    import patch_ng

    files = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if name.startswith(tuple(PIN.unpack)) and (content := tar.extractfile(member)):
                files[name] = content.read()
    with tempfile.TemporaryDirectory() as scratch:
        write_tree(Path(scratch), files)
        for patch in patch_files:
            parsed = patch_ng.fromfile(str(patch))
            if not parsed or not parsed.apply(root=scratch):
                raise BuildError(f"{patch.name} does not apply to FlexFlow {PIN.version}.")
        return read_tree(Path(scratch))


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


def _download(destination: Path) -> None:
    # pip download would run upstream's setup.py, which installs Rust.
    from unearth import PackageFinder

    offline = "".join(pip_setting("no-index")).lower() in ("1", "true", "yes", "on")
    default = [each["url"] for each in PackageFinder().sources]
    indexes = (pip_setting("index-url") or default) + pip_setting("extra-index-url")
    if certificates := pip_setting("cert"):
        os.environ.setdefault("SSL_CERT_FILE", " ".join(certificates))
    try:
        finder: Any = PackageFinder(
            index_urls=[] if offline else indexes,
            find_links=pip_setting("find-links") or [str(destination.parent)],
            trusted_hosts=pip_setting("trusted-host"),
            no_binary=["flexflow"],
            ignore_compatibility=True,
        )
        best = finder.find_best_match(f"flexflow=={PIN.version}").best
        if best is None:
            raise LookupError("pip's indexes do not list it, or cannot be reached")
        if best.link.is_file:
            shutil.copy(best.link.file_path, destination)
            return
        with finder.session.get_stream(best.link.normalized) as response:
            response.raise_for_status()
            destination.write_bytes(b"".join(response.iter_bytes()))
    except Exception as error:  # unearth's, its HTTP client's and the disk's
        raise BuildError(
            f"cannot download {PIN.file_name}: {error}. Check the network, or {_USE_LOCAL}."
        ) from error
