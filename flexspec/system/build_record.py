"""What the engine was built from and for. Readable without loading native code."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

RECORD_NAME = "build.json"


@dataclass(frozen=True)
class BuildRecord:
    archs: list[int]
    cuda_version: str
    compiler: str
    flexflow_version: str
    flexflow_sha256: str
    patches: list[str]

    @property
    def cuda_major(self) -> int:
        return int(self.cuda_version.split(".")[0])


def native_folder() -> Path | None:
    spec = find_spec("flexspec_native")
    folders = map(Path, spec.submodule_search_locations or []) if spec else []
    return next((folder for folder in folders if (folder / RECORD_NAME).is_file()), None)


def read_build_record() -> BuildRecord | None:
    """None in the +cpu variant."""
    folder = native_folder()
    return BuildRecord(**json.loads((folder / RECORD_NAME).read_bytes())) if folder else None
