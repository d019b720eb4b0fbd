"""python -m wheels: build, check and index prebuilt wheels, or move the FlexFlow pin."""

import argparse
import sys

from . import building, index, inspection, pin, repair
from .errors import BuildError


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m wheels", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (building, repair, inspection, index, pin):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
