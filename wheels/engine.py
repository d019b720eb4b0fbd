"""Builds the engine library inside the build cache.

There is one work folder per pin and toolchain, where Ninja recompiles only what a new arch or patch
touches. Finished engines are kept beside it, and serve every Python.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from flexspec.system import build_record
from flexspec.system.build_record import RECORD_NAME, BuildRecord

from . import host, source
from .cache import cache_root, key_of, locked, publishing, read_tree, write_tree
from .errors import CPU_ROUTE, BuildError
from .settings import Settings
from .source import CHECKOUT, PIN, THIRD_PARTY
from .variant import Variant

LIBRARY = "libflexspec_engine.so"
# These could put host-specific code into the wheel, and are no part of the cache's key.
IGNORED_VARIABLES = ("CXXFLAGS", "CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_LICENCES = {
    "FlexFlow.txt": "LICENSE",
    "Legion.txt": "deps/legion/LICENSE.txt",
    "nlohmann-json.txt": "deps/json/LICENSE.MIT",
    "tl-optional.txt": "deps/optional/COPYING",
    "mpark-variant.txt": "deps/variant/LICENSE.md",
}
_MOVE_CACHE = "set FLEXSPEC_BUILD_CACHE to a folder on another disk"


class EngineBuild:
    def __init__(self, variant: Variant, settings: Settings) -> None:
        self.variant, self.settings = variant, settings
        self.compiler = host.find_compiler()
        toolkit = variant.toolkit
        toolchain = key_of(
            PIN.sha256, self.compiler, toolkit.version, toolkit.compiler.root, toolkit.cublas.root
        )
        self._project = {
            f"{folder.relative_to(CHECKOUT)}/{name}": content
            for folder in (CHECKOUT / "native", THIRD_PARTY)
            for name, content in read_tree(folder).items()
            if name != "bindings.cc"
        }
        self.work = cache_root() / "work" / toolchain
        recipe = [Path(file).read_bytes() for file in (__file__, build_record.__file__)]
        key = key_of(toolchain, variant.archs, self._project, recipe)
        self.product = cache_root() / "engines" / key

    def check(self) -> None:
        """Find what would stop the build, before pip downloads a compiler for it."""
        host.require_python_headers()
        if self.settings.flexflow_source:
            source.verify(self.settings.flexflow_source)
        if self.product.is_dir():
            return
        from_wheels = host.GIB if self.variant.toolkit.requirements else 0
        host.require_disk(cache_root(), host.GIB + from_wheels // 2, _MOVE_CACHE)
        host.require_disk(Path(tempfile.gettempdir()), host.GIB // 2 + from_wheels, "set TMPDIR")
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.work).close()
        except OSError as error:
            raise BuildError(
                f"cannot write to the build cache {cache_root()} ({error.strerror}): {_MOVE_CACHE}."
            ) from None

    def build(self) -> Path:
        """The folder with the library, its build record and its licences."""
        self.check()
        if not self.product.is_dir():
            with locked(self.work, lambda: _announce("waiting for another build")) as lock:
                if not self.product.is_dir():
                    self._compile(lock)
        return self.product

    def _compile(self, lock: int) -> None:
        archive = source.fetch(self.settings.flexflow_source)
        self.variant.toolkit.compiler.install()
        self.variant.toolkit.cublas.install()
        write_tree(self.work / "project", self._project)
        # From the copy, which is what the key describes even if the checkout changes meanwhile.
        patches = source.patches(self.work / "project")
        upstream = source.patched_files(archive, patches)
        write_tree(self.work / "flexflow", upstream)

        jobs = self.settings.jobs or host.count_jobs()
        _announce(f"compiling the engine for {self.variant.label} with {jobs} jobs (minutes)")
        objects = self.work / "objects"
        # It may name a CMake from an earlier build environment, or be cut short.
        (objects / "CMakeCache.txt").unlink(missing_ok=True)
        project = self.work / "project" / "native"
        definitions = [f"-D{name}={value}" for name, value in self._definitions().items()]
        self._run([_tool("cmake"), "-GNinja", f"-S{project}", f"-B{objects}", *definitions], lock)
        self._run([_tool("ninja"), f"-C{objects}", f"-j{jobs}"], lock)

        with publishing(self.product) as folder:
            notices = {f"licenses/{name}": upstream[path] for name, path in _LICENCES.items()}
            record = json.dumps(asdict(self._record(patches)), indent=2).encode()
            write_tree(folder, {RECORD_NAME: record, **notices})
            shutil.copy(objects / LIBRARY, folder)

    def _definitions(self) -> dict[str, object]:
        toolkit = self.variant.toolkit
        headers = [toolkit.compiler.find("cuda.h"), toolkit.cublas.find("cublas_v2.h")]
        # Naming /usr/include would upset the compiler's own search order.
        includes = dict.fromkeys(str(each.parent) for each in headers if each)
        includes.pop("/usr/include", None)
        return {
            "CMAKE_BUILD_TYPE": "",
            "CMAKE_MAKE_PROGRAM": _tool("ninja"),
            "CMAKE_CXX_COMPILER": self.compiler.path,
            "CMAKE_CUDA_HOST_COMPILER": self.compiler.path,
            "CMAKE_CUDA_COMPILER": toolkit.compiler.root / "bin" / "nvcc",
            "FF_CUDA_ARCH": ";".join(map(str, self.variant.archs)),
            "FF_CUDA_INCLUDES": ";".join(includes),
            "FF_CUDART": toolkit.compiler.find(f"libcudart.so.{toolkit.major}"),
            "FF_CUBLAS": toolkit.cublas.find(f"libcublas.so.{toolkit.major}"),
            "FF_SOURCE_DIR": self.work / "flexflow",
        }

    def _record(self, patches: list[Path]) -> BuildRecord:
        return BuildRecord(
            archs=list(self.variant.archs),
            cuda_version=self.variant.toolkit.version,
            compiler=self.compiler.version,
            flexflow_version=PIN.version,
            flexflow_sha256=PIN.sha256,
            patches=[patch.stem for patch in patches],
        )

    def _run(self, command: list[str], lock: int) -> None:
        environment = {
            key: value for key, value in os.environ.items() if key not in IGNORED_VARIABLES
        }
        # CMake links a test program, and nvcc looks in lib64 where NVIDIA's wheels have lib.
        libraries = [
            str(self.variant.toolkit.compiler.root / "lib"),
            os.environ.get("LIBRARY_PATH"),
        ]
        environment["LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
        if subprocess.run(command, env=environment, pass_fds=[lock], check=False).returncode:
            raise BuildError(
                f"the engine did not compile with {self.compiler.version} and CUDA "
                f"{self.variant.toolkit.version}; the cause is above. If nvcc refuses the "
                "compiler, point CXX at an older g++. If a compiler was killed, lower "
                f"--config-settings=jobs=N. A new attempt resumes in {self.work}.\n{CPU_ROUTE}"
            )


def _tool(name: str) -> str:
    # The wheels' launchers are beside the interpreter where its environment is not activated.
    folders = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise BuildError(f"{name} is missing. Without build isolation, first run: pip install {name}")


def _announce(message: str) -> None:
    print(f"flexspec: {message}", flush=True)
    if not sys.stdout.isatty():
        # pip hides a build's output unless it is given -v.
        with contextlib.suppress(OSError), Path("/dev/tty").open("w") as terminal:
            print(f"\nflexspec: {message}", file=terminal)
