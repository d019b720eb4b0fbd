"""Times the engine beside transformers, in one run, on random weights of a real shape.

Random weights accept no drafts, so this measures what a step costs and not what it gains.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import flexspec
from flexspec.system import gpus

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
# A target and its drafter.
SHAPES = {
    "7b": [(32000, 4096, 11008, 32, 32), (32000, 768, 3072, 2, 12)],
    "135m": [(49152, 576, 1536, 30, 9), (49152, 576, 1536, 2, 9)],
    "tiny": [(320, 64, 128, 2, 1), (320, 64, 128, 1, 1)],
}
STEPS = 32


def make_model(shape: tuple[int, ...], folder: Path, device: str) -> Any:
    config = transformers.LlamaConfig(
        **dict(zip(SIZES.split(), shape, strict=True)), eos_token_id=None
    )
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    network.save_pretrained(folder)
    return network.eval()


def median_ms(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])  # the first is a warm-up


def measure(generate: Callable[[list[int], int], int], repeats: int) -> tuple[float, float]:
    """A step, and the first token of a long prompt. `generate` returns its number of steps."""
    short, long = list(range(8)), [token % 300 for token in range(1000)]
    first = median_ms(lambda: generate(short, 1), repeats)
    whole = median_ms(lambda: generate(short, 1 + STEPS), repeats)
    return (whole - first) / generate(short, 1 + STEPS), median_ms(
        lambda: generate(long, 1), repeats
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        target, draft = Path(scratch, "target"), Path(scratch, "draft")
        make_model(SHAPES[options.shape][1], draft, device)
        peer = make_model(SHAPES[options.shape][0], target, device)

        def with_transformers(prompt: list[int], count: int) -> int:
            ids = torch.tensor([prompt], device=device)
            peer.generate(ids, do_sample=False, max_new_tokens=count).cpu()
            return count - 1

        rows = {f"transformers on {device}": measure(with_transformers, options.repeats)}
        peer = None  # the card may not hold two copies
        torch.cuda.empty_cache()

        llm = flexspec.LLM(target, draft, backend="flexflow", dtype="float16")
        for mode in ("incr", "sequence", "tree"):

            def with_flexspec(prompt: list[int], count: int, mode: str = mode) -> int:
                return llm.generate(prompt, mode=mode, max_new_tokens=count).stats.steps

            rows[f"flexflow, {mode}"] = measure(with_flexspec, options.repeats)

    card = gpus.query_cuda().gpus[0]
    print(f"\n{card.name} (sm_{card.arch}), shape {options.shape}, float16, batch 1\n")
    print(
        "| | ms a step | ratio | ms to the first token after 1,000 | ratio |\n|---|---|---|---|---|"
    )
    peer_step, peer_first = next(iter(rows.values()))
    for name, (step, first) in rows.items():
        ratios = step / peer_step, first / peer_first
        print(f"| {name} | {step:.2f} | {ratios[0]:.2f} | {first:.0f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
