import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .process import CHECKOUT, succeed

PACKAGED = ["flexspec", "native", "third_party", "wheels"]
PACKAGED_FILES = ["CMakeLists.txt", "LICENSE", "NOTICE", "README.md", "pyproject.toml"]


@dataclass(frozen=True)
class Installation:
    python: Path
    site: Path
    log: str


def copy_checkout(destination):
    for name in PACKAGED:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / name, destination / name, ignore=ignored)
    for name in PACKAGED_FILES:
        shutil.copy(CHECKOUT / name, destination)
    return destination


def install_from_git(folder, arch):
    """A fresh environment, installed from a repository that no longer exists."""
    repository, environment = copy_checkout(folder / "repository"), folder / "environment"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "copy"]):
        succeed(*git, *command, cwd=repository)
    succeed(sys.executable, "-m", "venv", environment)
    python = environment / "bin" / "python"
    install = ["install", "-v", f"git+{repository.as_uri()}", f"--config-settings=cuda_arch={arch}"]
    done = succeed(python, "-m", "pip", *install, cwd=folder, timeout=None)
    shutil.rmtree(repository)
    [site] = environment.glob("lib/python*/site-packages")
    return Installation(python, site, done.stdout + done.stderr)
