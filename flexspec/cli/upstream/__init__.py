"""FlexFlow's two programs, with its flags and its records."""

import sys

from .. import main


def incr_decoding() -> int:
    return main(["incr_decoding", *sys.argv[1:]])


def spec_infer() -> int:
    return main(["spec_infer", *sys.argv[1:]])
