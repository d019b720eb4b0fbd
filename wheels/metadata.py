"""The version and the dependencies that follow from the variant: a dynamic-metadata provider."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flexspec.system.loader import runtime_wheels

# scikit-build-core imports this module by itself, so the backend leaves the label here.
LABEL_VARIABLE = "_FLEXSPEC_VARIANT"


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    label = os.environ.get(LABEL_VARIABLE)
    # pip rejects a wheel whose version differs from that of the sdist it came from.
    local = f"+{label}" if label and not Path("PKG-INFO").exists() else ""
    cuda = re.match(r"cu(\d+)", label or "")
    extra = runtime_wheels(int(cuda[1])) if cuda else project["optional-dependencies"]["torch"]
    return {
        "version": settings["version"] + local,
        "dependencies": [*settings["dependencies"], *(extra if label else [])],
    }


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}
