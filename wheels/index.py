"""A static package index for each variant. In a shared one, pip would take any arch's wheel."""

import argparse
import email
import html
import shutil
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .errors import BuildError
from .inspection import require_fit
from .names import WheelName
from .source import sha256


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("index", help="write an index that pip and uv install from")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--wheels", type=Path, default=Path("dist"), metavar="FOLDER", help="(%(default)s)")
    add("--output", type=Path, metavar="FOLDER", help="(index, among the wheels)")
    add("--no-inspect", action="store_true", help="for wheels that are published already")


def _run(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.wheels
    output: Path = arguments.output or folder / "index"
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        raise BuildError(f"{folder} has no wheels. Make some: python -m wheels build --arch 89")
    for wheel in [] if arguments.no_inspect else wheels:
        require_fit(wheel)
    for label in write_index(wheels, output):
        print((output / label).absolute().as_uri())


def write_index(wheels: list[Path], output: Path) -> list[str]:
    """Adds to what `output` holds already, and returns all its labels."""
    for wheel in wheels:
        _link(wheel)  # so that a bad one is refused before anything changes
    for wheel in wheels:
        project = output / WheelName.of(wheel).label / "flexspec"
        project.mkdir(parents=True, exist_ok=True)
        if project.resolve() != wheel.parent.resolve():
            shutil.copy(wheel, project)
    projects = sorted(output.glob("*/flexspec"))
    for project in projects:
        _write_page(project, [_link(wheel) for wheel in sorted(project.glob("*.whl"))])
        _write_page(project.parent, [_folder_link(project)])
    _write_page(output, [_folder_link(project.parent) for project in projects])
    return [project.parent.name for project in projects]


def _link(wheel: Path) -> str:
    try:
        with zipfile.ZipFile(wheel) as archive:
            content = archive.read(f"flexspec-{WheelName.of(wheel).version}.dist-info/METADATA")
    except (zipfile.BadZipFile, KeyError) as error:
        raise BuildError(f"{wheel} is damaged or renamed ({error}): build it again.") from None
    pythons = html.escape(email.message_from_bytes(content).get("Requires-Python", ""))
    target = f"{quote(wheel.name)}#sha256={sha256(wheel)}"
    return f'<a href="{target}" data-requires-python="{pythons}">{wheel.name}</a>'


def _folder_link(folder: Path) -> str:
    return f'<a href="{quote(folder.name)}/">{html.escape(folder.name)}</a>'


def _write_page(folder: Path, links: list[str]) -> None:
    body = "".join(f"{link}<br>\n" for link in links)
    head = '<meta name="pypi:repository-version" content="1.0"><title>flexspec</title>'
    page = f"<!DOCTYPE html>\n<html><head>{head}</head><body>\n{body}</body></html>\n"
    (folder / "index.html").write_text(page)
