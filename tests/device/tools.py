"""The compiler, cuobjdump and the cache of what they made."""

import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from wheels.cache import cache_root, key_of

SOURCES = Path(__file__).parent / "card"
KERNEL_HEADERS = ["floats.h", "kernel.h", "launch.h"]
# Exact arithmetic needs fused multiply-add only where the PTX asks for it.
FLAGS = [
    "-std=c++20",
    "-O2",
    "-march=native",
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
    "-fvisibility=hidden",
    "-shared",
    "-fPIC",
]
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), os.defpath, "/usr/local/cuda/bin"])


def find(name, fix):
    return shutil.which(name, path=SEARCH_PATH) or sys.exit(f"no {name} found: {fix}")


def compiler():
    return find("g++", "install g++ 12 or newer")


def cuobjdump(*arguments):
    try:
        files = metadata.files("nvidia-cuda-cuobjdump")
        program = next(file.locate() for file in files if file.name == "cuobjdump")
    except metadata.PackageNotFoundError:
        program = find("cuobjdump", "pip install nvidia-cuda-cuobjdump")
    return output_of(program, *arguments)


def output_of(*command):
    environment = {**os.environ, "PATH": SEARCH_PATH}
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def _folder_for(files):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return key_of(platform.machine(), features, *FLAGS, *(file.read_text() for file in files))


@functools.cache
def cache():
    """A folder for this version of the device on this kind of processor."""
    files = [*Path(__file__).parent.glob("*.py"), *SOURCES.iterdir()]
    sources = (file for file in sorted(files) if not file.name.startswith("test_"))
    return cache_root() / "device" / _folder_for(sources)


def kernel_cache(device_cache):
    """Compiled kernels outlive a change to the rest of the device."""
    headers = (SOURCES / name for name in KERNEL_HEADERS)
    return device_cache.parent / _folder_for(headers) / "kernels"


def build_library(output, *arguments):
    """Compile once. The rename keeps concurrent and interrupted runs safe."""
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            built = Path(scratch) / output.name
            output_of(compiler(), *FLAGS, f"-I{SOURCES}", *arguments, "-o", built)
            built.replace(output)
    return output
