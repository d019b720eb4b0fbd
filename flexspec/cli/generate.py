"""flexspec generate PROMPT: the text goes to stdout, progress and figures to stderr."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from ..llm import generate
from ..options import (
    BACKENDS,
    DEFAULT_GAMMA,
    DEFAULT_TREE,
    MODES,
    DecodeOptions,
    LoadOptions,
    names_of,
)
from .terminal import write


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue a prompt", allow_abbrev=False)
    parser.set_defaults(run=run)
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--json", action="store_true", help="write the whole result as JSON")

    add = parser.add_argument_group("loading").add_argument
    add("--model", required=True, help="the target: a Hugging Face id or a folder")
    add("--draft", action=_Once, help="a smaller model with the same tokenizer")
    add("--backend", choices=BACKENDS)
    add("--dtype", help="float16, bfloat16 or float32")
    add("--device", help="cpu, cuda or cuda:N")
    add("--max-length", type=int, metavar="N", help="limit on prompt and output together")

    add = parser.add_argument_group("decoding").add_argument
    tree = ",".join(map(str, DEFAULT_TREE))
    add("--mode", choices=MODES, help="auto is tree with a drafter and incr without")
    add("--gamma", type=int, metavar="N", help=f"drafts a step in sequence mode ({DEFAULT_GAMMA})")
    add("--tree", type=_integers, metavar="WIDTHS", help=f"width at each depth ({tree})")
    add("--max-new-tokens", type=int, metavar="N", help=f"({DecodeOptions.max_new_tokens})")
    add("--temperature", type=float, metavar="T", help="only 0: decoding is greedy")
    add(
        "--stop-token-ids", type=_integers, metavar="IDS", help="ids that end the text, as EOS does"
    )
    add("--ignore-eos", action="store_true", help="go on past EOS")


def run(arguments: argparse.Namespace) -> None:
    names = names_of(LoadOptions) + names_of(DecodeOptions)
    result = generate(arguments.prompt, **{name: getattr(arguments, name) for name in names})
    write(sys.stdout, json.dumps(asdict(result)) if arguments.json else result.text)
    stats = result.stats
    write(
        sys.stderr,
        f"{len(result.token_ids)} tokens in {stats.seconds:.2f} s, "
        f"{stats.tokens_per_second:.1f} tokens/s, tau {stats.tau:.2f} over {stats.steps} steps "
        f"({result.backend}, {result.mode}, ended by {result.finish_reason})",
    )


class _Once(argparse.Action):
    """argparse would keep the last value and drop the others silently."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} can be given only once")
        setattr(namespace, self.dest, value)


def _integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of whole numbers such as 1,1,3"
        ) from None
