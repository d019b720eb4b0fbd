"""The options of `LLM` and its calls, as flags."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from ..backends.job import KERNELS
from ..options import (
    BACKENDS,
    DEFAULT_GAMMA,
    DEFAULT_TREE,
    MODES,
    SAMPLERS,
    DecodeOptions,
    LoadOptions,
    names_of,
)

KERNELS_HELP = "of the engine: tuned, flexspec's own and the default, or upstream, FlexFlow's"


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading").add_argument
    add("--model", required=True, help="the target: a Hugging Face id or a folder")
    add("--draft", action="append", help="a smaller model, or ngram; repeat it for several")
    add("--backend", choices=BACKENDS)
    add("--kernels", choices=KERNELS, help=KERNELS_HELP)
    add("--dtype", help="float16, bfloat16 or float32")
    add("--device", help="cpu, cuda or cuda:N")
    add("--tensor-parallel", type=int, metavar="N", help="split each layer over N GPUs (1)")
    add("--pipeline-parallel", type=int, metavar="N", help="cut the layers into N stages (1)")
    add("--max-length", type=int, metavar="N", help="limit on prompt and output together")
    add("--max-batch", type=int, metavar="N", help="prompts that run at once")
    add(
        "--quantization-config",
        type=json_object,
        metavar="JSON",
        help='for the target, on torch: {"quant_method": "bitsandbytes", "load_in_4bit": true}',
    )
    add(
        "--quantize-draft",
        action="store_true",
        default=None,
        help="on a CPU, speed up the drafters with a copy of their weights in 8 bits",
    )
    add(
        "--pack-weights",
        action=argparse.BooleanOptionalAction,
        help="on a CPU, copy matrices into a faster layout (default: if there is memory for it)",
    )
    add(
        "--cache-folder",
        "-cache-folder",
        metavar="DIR",
        help="a FlexFlow cache to read models from",
    )
    add("--offload", action="store_true", help="keep the layers that do not fit in host memory")
    add("--isolate", action="store_true", help="run the models in a child process")
    add("--max-gpu-memory", type=int, metavar="MIB", help="a ceiling for weights and KV caches")
    add("--max-host-memory", type=int, metavar="MIB", help="a ceiling for offloaded weights")
    add(
        "--graph-upload",
        action=argparse.BooleanOptionalAction,
        help="upload the engine's CUDA graphs at capture, not at their first launch (off)",
    )


def add_decoding(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument_group("decoding").add_argument
    tree = ",".join(map(str, DEFAULT_TREE))
    add("--mode", choices=MODES, help="auto, the default, drafts as much as pays")
    add("--gamma", type=int, metavar="N", help=f"drafts a step in sequence mode ({DEFAULT_GAMMA})")
    add("--tree", type=integers, metavar="WIDTHS", help=f"width at each depth ({tree})")
    add("--budgets", type=matrix, metavar="ROWS", help="of a cascade, such as 4,6/0,4")
    add("--lenience", type=float, metavar="L", help="between the drafters of a cascade")
    add("--block-size", type=int, metavar="N", help="of a DFlash drafter (as it was trained)")
    add("--denoise-steps", type=int, metavar="N", help="passes of a DFlash drafter a block (1)")
    add("--temperature", type=float, metavar="T", help="0, the default, is greedy")
    add_output_options(add, max_new_tokens)
    add(
        "--reuse-cache",
        action=argparse.BooleanOptionalAction,
        help="skip the start of a prompt that is still in the KV cache (on in a chat)",
    )


def add_output_options(add: Callable[..., Any], max_new_tokens: int) -> None:
    add("--max-new-tokens", type=int, metavar="N", default=max_new_tokens, help="(%(default)s)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--seed", type=int, metavar="N", help="repeats a sampled output")
    add("--sampler", choices=SAMPLERS, help="how sampled drafts are verified")
    add("--stop", action="append", metavar="TEXT", help="ends the text; repeat it for several")
    add("--stop-token-ids", type=integers, metavar="IDS", help="ids that end the text, as EOS does")
    add("--ignore-eos", action="store_true", help="go on past EOS")


def given(arguments: argparse.Namespace, kind: type[LoadOptions | DecodeOptions]) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names_of(kind)}
    return {name: value for name, value in values.items() if value is not None}


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of whole numbers such as 1,1,3"
        ) from None


def matrix(text: str) -> list[list[int]]:
    return [integers(row) for row in text.split("/")]


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object such as {{"name": 1}}')
    return value
