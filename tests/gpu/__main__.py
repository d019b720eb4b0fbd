"""python -m tests.gpu [STAGE...]: build for this machine's card, test on it, and time it."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec

from wheels import source
from wheels.errors import BuildError

INPUTS = source.CHECKOUT / ".gpu-inputs"
SITE = source.CHECKOUT / "build" / f"gpu-{sys.implementation.cache_tag}"
# Pure Python and small. The rest must be on the machine: docs/testing.md lists it.
CARRIED = ["scikit-build-core>=1.2,<2", "pybind11>=3", "patch-ng", "nvidia-ml-py", "pytest-timeout"]


def python(*arguments):
    search_path = filter(
        None, [str(SITE / "tools"), str(SITE / "package"), os.getenv("PYTHONPATH")]
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *map(str, arguments)]
    if status := subprocess.run(command, cwd=source.CHECKOUT, env=environment).returncode:
        sys.exit(status)


def prepare(_options):
    """The only stage that needs a network. Run it before you rent the card."""
    shutil.rmtree(INPUTS, ignore_errors=True)
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", INPUTS, *CARRIED)
    shutil.copy(source.fetch(None), INPUTS)
    print(f"{INPUTS}: {sum(file.stat().st_size for file in INPUTS.iterdir()) >> 20} MiB")


def build(_options):
    archive = INPUTS / source.PIN.file_name
    if not archive.is_file():
        sys.exit(
            f"{archive} is missing: run `python -m tests.gpu prepare` where there is a network"
        )
    shutil.rmtree(SITE, ignore_errors=True)
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--target"]
    python(*install, SITE / "tools", "--quiet", *INPUTS.glob("*.whl"))
    settings = [
        "--config-settings=cuda_arch=native",
        f"--config-settings=flexflow_source={archive}",
    ]
    python(*install, SITE / "package", "--verbose", "--no-build-isolation", ".", *settings)


def test(options):
    python("-m", "flexspec", "doctor", "--run")
    selected = ["tests/backends", "tests/test_llm.py", "tests/test_chat.py"]
    selected += [f"tests/decoding/test_{name}.py" for name in ("greedy", "drafters", "scheduler")]
    if not find_spec("bitsandbytes"):
        print("bitsandbytes is not installed, so quantised checkpoints are not tested")
        selected += ["--ignore", "tests/backends/torch/test_quantization.py"]
    kinds = ["-m", "not emulated and not network", "-k", options.only]
    python("-m", "pytest", "--gpu", "-q", *selected, *kinds)


def timings(options):
    python("-m", "benchmarks.passes", "--shape", options.shape)


STAGES = {"prepare": prepare, "build": build, "test": test, "time": timings}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; all but the first")
    parser.add_argument("--only", default="", help="run the tests that match, as pytest's -k")
    parser.add_argument("--shape", default="7b", help="of the timed model: 7b, 135m or tiny")
    options = parser.parse_args()
    stages = options.stages or ["build", "test", "time"]
    if unknown := set(stages) - STAGES.keys():
        parser.error(f"unknown stage {unknown.pop()}: choose from {', '.join(STAGES)}")
    # A stage can run alone, and never on a stale engine. From the cache, a build takes seconds.
    if "build" not in stages and stages != ["prepare"]:
        stages.append("build")
    for name in (name for name in STAGES if name in stages):
        started = time.monotonic()
        STAGES[name](options)
        print(f"== {name}: done in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(str(error))
