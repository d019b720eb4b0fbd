"""The release's wheels without a container: one for each arch and Python, built by pip."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .errors import BuildError
from .matrix import MATRIX
from .repair import auditwheel, repair
from .settings import parse_settings
from .source import CHECKOUT
from .variant import choose_variant


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("build", help="build, repair and inspect a wheel for each arch")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--arch", required=True, help="such as 89,90,120. none is +cpu, and all is a release's")
    majors = [str(cuda.major) for cuda in MATRIX.cuda]
    add("--cuda", choices=majors, help="(the local toolkit's, else the driver's, else 13)")
    add("--python", action="append", metavar="EXE", help="repeat it for several (this one)")
    add("--output", type=Path, default=Path("dist"), metavar="FOLDER", help="(%(default)s)")


def _run(arguments: argparse.Namespace) -> None:
    # Everything that can be refused comes before the first compile.
    variants = variants_for(arguments.arch, arguments.cuda)
    pythons = [_find_python(name) for name in arguments.python or [sys.executable]]
    if (CHECKOUT / "PKG-INFO").exists():
        raise BuildError("wheels that are built from an sdist have no label: build in a checkout.")
    if set(variants) != {"cpu"}:
        auditwheel()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for label, settings in variants.items():
        for python in pythons[:1] if label == "cpu" else pythons:
            print(f"Building {label} for {python}", file=sys.stderr, flush=True)
            print(_build(python, settings, arguments.output), flush=True)


def variants_for(archs: str, cuda: str | None) -> dict[str, dict[str, str]]:
    """The build's settings, by label."""
    words = re.findall(r"[^,;\s]+", archs.lower())
    if words == ["all"]:
        words = [*map(str, MATRIX.archs), "none"]
    if not words:
        raise BuildError("--arch needs at least one arch, such as 89.")
    variants = {}
    for word in words:
        settings = {"cuda_arch": word} | ({"cuda": cuda} if cuda else {})
        try:
            variant = choose_variant(parse_settings(settings))
        except BuildError as error:
            advice = str(error).replace("--config-settings=cuda_arch=", "--arch ")
            raise BuildError(advice.replace("--config-settings=cuda=", "--cuda ")) from None
        variants[variant.label if variant else "cpu"] = settings
    return variants


def _find_python(name: str) -> str:
    if path := shutil.which(name) or shutil.which(f"python{name}"):
        return path
    raise BuildError(f"there is no Python named {name}: give its path, or a version on PATH.")


def _build(python: str, settings: dict[str, str], output: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "--python", python]
        flags = [f"--config-settings={name}={value}" for name, value in settings.items()]
        command = [*pip, "wheel", "--verbose", "--no-deps", "--wheel-dir", scratch, *flags]
        if subprocess.run([*command, str(CHECKOUT)], stdout=sys.stderr, check=False).returncode:
            raise BuildError("the build failed; the cause is above.")
        [wheel] = Path(scratch).glob("*.whl")
        return repair(wheel, output)
