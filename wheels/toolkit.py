"""nvcc and cuBLAS: from a local toolkit where it has them, else from NVIDIA's wheels."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from flexspec.system.arch import OLDEST_ARCH

from .cache import cache_root, publishing
from .errors import CPU_ROUTE, BuildError

# A matched set: a newer NVVM would emit PTX that this ptxas refuses.
_COMPILER_WHEELS = {
    "nvidia-cuda-nvcc": "13.0.88",
    "nvidia-nvvm": "13.0.88",
    "nvidia-cuda-crt": "13.0.88",
    "nvidia-cuda-runtime": "13.0.96",
    "nvidia-cuda-cccl": "13.0.85",
}
_WHEEL_ARCHS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
_CUBLAS_WHEELS = {12: {"nvidia-cublas-cu12": "12.8.4.1"}, 13: {"nvidia-cublas": "13.1.0.3"}}
# Half a gigabyte that linking does not need.
_NOT_COPIED = ("libcublasLt", "libnvblas")


@dataclass(frozen=True)
class Component:
    """A folder with bin, include and lib.

    pip's build environment has a new path each time, which would make every object stale. So
    `wheels` are copied into the build cache, and then never downloaded again.
    """

    root: Path
    wheels: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_wheels(cls, wheels: dict[str, str]) -> "Component":
        name, version = next(iter(wheels.items()))
        return cls(cache_root() / "cuda" / f"{name}-{version}", tuple(wheels.items()))

    @property
    def requirements(self) -> list[str]:
        return [] if self.root.is_dir() else [f"{name}=={version}" for name, version in self.wheels]

    def find(self, name: str) -> Path | None:
        targets = [
            f"{each}/{part}" for each in self.root.glob("targets/*") for part in ("include", "lib")
        ]
        folders = ["include", "lib64", "lib", "lib/x86_64-linux-gnu", *sorted(targets)]
        return next((path for each in folders if (path := self.root / each / name).exists()), None)

    def install(self) -> None:
        if not self.requirements:
            return
        with publishing(self.root) as folder:
            for name, _ in self.wheels:
                try:
                    files = metadata.files(name) or []
                except metadata.PackageNotFoundError:
                    raise BuildError(
                        f"{name} is not installed. Without build isolation, first run: "
                        f"pip install {' '.join(self.requirements)}"
                    ) from None
                for file in files:
                    if file.parts[0] == "nvidia" and not file.name.startswith(_NOT_COPIED):
                        copy = folder.joinpath(*file.parts[2:])
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(file.locate(), copy)


@dataclass(frozen=True)
class Toolkit:
    version: str
    archs: tuple[int, ...]
    compiler: Component
    cublas: Component

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    @property
    def requirements(self) -> list[str]:
        return self.compiler.requirements + self.cublas.requirements


def choose_toolkit(wanted: int | None, driver_major: int | None) -> Toolkit:
    """The CUDA major is the one wanted, else the local toolkit's, else the driver's, else 13."""
    local = next((each for each in _local_toolkits() if wanted in (None, each.major)), None)
    major = wanted or (local.major if local else min(driver_major or 13, 13))
    if driver_major is not None and driver_major < max(major, 12):
        fix = ", or add --config-settings=cuda=12" if driver_major == 12 else ""
        raise BuildError(
            f"the driver runs CUDA {driver_major} at most, but this build would need CUDA "
            f"{max(major, 12)}. Update the driver{fix}.\n{CPU_ROUTE}"
        )
    if local:
        return local
    if major == 12:
        raise BuildError(
            "CUDA 12 needs a local toolkit, because NVIDIA's CUDA 12 wheels have no nvcc. Install "
            "one (conda install -c conda-forge cuda-nvcc=12.8 cuda-cudart-dev=12.8) and put nvcc "
            f"on PATH or set CUDA_HOME.\n{CPU_ROUTE}"
        )
    return Toolkit(
        _COMPILER_WHEELS["nvidia-cuda-nvcc"],
        _WHEEL_ARCHS,
        Component.from_wheels(_COMPILER_WHEELS),
        Component.from_wheels(_CUBLAS_WHEELS[major]),
    )


def _local_toolkits() -> Iterator[Toolkit]:
    """CUDA_HOME or CUDA_PATH if one is set; otherwise nvcc on PATH, then /usr/local/cuda."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = (
        [f"{home}/bin/nvcc"] if home else [shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"]
    )
    for nvcc in filter(None, candidates):
        version = re.search(r"V((1[23])\.\d+\.\d+)", _output(nvcc, "--version"))
        # What is on PATH may be a wrapper script; nvcc itself knows where it lives.
        here = re.search(r"_HERE_=(.*)", _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
        if not version or not here:
            continue
        major = int(version[2])
        roots = (Path(here[1]).resolve().parent, Path(nvcc).parent.parent)
        compiler = next(
            (each for each in map(Component, roots) if _has(each, "cuda.h", "cudart", major)), None
        )
        if compiler is None:
            continue
        archs = {int(arch) for arch in re.findall(r"_(\d+)\b", _output(nvcc, "--list-gpu-arch"))}
        has_cublas = _has(compiler, "cublas_v2.h", "cublas", major)
        yield Toolkit(
            version[1],
            tuple(sorted(arch for arch in archs if arch >= OLDEST_ARCH)),
            compiler,
            compiler if has_cublas else Component.from_wheels(_CUBLAS_WHEELS[major]),
        )


def _has(component: Component, header: str, library: str, major: int) -> bool:
    return bool(component.find(header) and component.find(f"lib{library}.so.{major}"))


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout + done.stderr
