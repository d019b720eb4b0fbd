"""The commands that repair or extend this install."""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

# Naming the packages works wherever flexspec itself was installed from.
ADD_TORCH = "pip install torch 'transformers>=5'"


def reinstall(archs: Iterable[int] = (), cuda: int | None = None, damaged: bool = False) -> str:
    """A sentence that ends with the command. With no archs, the build detects the card."""
    settings = f"--config-settings=cuda_arch={','.join(map(str, archs)) or 'native'}"
    if cuda:
        settings += f" --config-settings=cuda={cuda}"
    url = _repository()
    if url is None:
        return f"Reinstall from the checkout: pip install . {settings}"
    # pip's wheel cache ignores settings, and pip leaves an equal version from a URL in place.
    flags = "--no-cache-dir --force-reinstall --no-deps" if damaged else "--no-cache-dir"
    return f"Reinstall: pip install {flags} {shlex.quote(url)} {settings}"


def _repository() -> str | None:
    with suppress(metadata.PackageNotFoundError, OSError, ValueError, LookupError, TypeError):
        origin = json.loads(metadata.distribution("flexspec").read_text("direct_url.json") or "")
        return f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return None
