from collections.abc import Sequence

from .upstream.flags import INCREMENTAL
from .upstream.run import run


def run_raw(argv: Sequence[str]) -> int:
    return run(INCREMENTAL, argv)
