"""The flexspec command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from ..errors import FlexSpecError, OptionError
from . import chat, generate, models
from .terminal import write


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flexspec", description="Speculative decoding with the target model's own output."
    )
    parser.add_argument("--version", action="version", version=f"flexspec {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (generate, chat, models):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except FlexSpecError as error:
        write(sys.stderr, f"flexspec: error: {error}")
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        write(sys.stderr, "flexspec: interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python reports it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _version() -> str:
    try:
        return version("flexspec")
    except PackageNotFoundError:
        return "(not installed)"
