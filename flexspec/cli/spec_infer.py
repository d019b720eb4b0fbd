from collections.abc import Sequence

from .upstream.flags import SPECULATIVE
from .upstream.run import run


def run_raw(argv: Sequence[str]) -> int:
    return run(SPECULATIVE, argv)
