"""NVIDIA's compute-sanitizer, which sees bad accesses and races in the card's own code."""

import os
import re
import shutil
import subprocess

TOOLS = {
    # The engine checks its own calls, and some of them may fail.
    "memcheck": ["--report-api-errors", "no"],
    # It is slow, and a race inside cuBLAS would not be ours.
    "racecheck": ["--kernel-name", "kns=flexspec"],
}
_REFUSAL = re.compile(r"Device not supported|Failed to initialize \w+ debugger interface")
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) ", re.MULTILINE)


class UnavailableError(Exception):
    pass


def find():
    home = os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH") or "/usr/local/cuda"
    program = shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")
    if not program:
        raise UnavailableError(f"compute-sanitizer is neither on PATH nor in {home}/bin")
    return program


def is_clean(tool, command, **options):
    """By its summary, because its status is the command's whatever it finds."""
    arguments = [find(), "--tool", tool, *TOOLS[tool], *command]
    done = subprocess.run(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    if refusal := _REFUSAL.search(done.stdout):
        raise UnavailableError(f"compute-sanitizer says: {refusal[0]}")
    print(done.stdout, end="", flush=True)
    return done.returncode == 0 and set(_SUMMARY.findall(done.stdout)) == {"0"}
