"""python -m tests.wheels.smoke WHEEL: cibuildwheel's test of the wheel that it has installed.

It needs neither pytest nor torch.
"""

import json
import subprocess
import sys
from pathlib import Path

from flexspec.doctor.smoke import MODES
from flexspec.system.loader import LOADED
from tests.device.install import Card, environment
from wheels.matrix import MATRIX
from wheels.names import WheelName

# Isolated, because Python would otherwise prefer the checkout's package to the wheel's.
INSTALLED = [sys.executable, "-I", "-m", "flexspec"]


def card_for(name):
    [cuda] = (each for each in MATRIX.cuda if each.major == name.cuda_major)
    return Card(min(name.archs), cuda=(cuda.major, cuda.minor))


def problems(report):
    checks = {check["name"]: check for check in report["checks"]}
    for name, check in checks.items():
        if check["status"] == "fail":
            yield "\n  ".join([f"{name}: {check['summary']}", *check["details"]])
    # doctor is also content with torch, and with the libraries of an image's toolkit.
    for mode in MODES:
        if mode not in checks or checks[mode]["facts"]["backend"] != "flexflow":
            yield f"{mode} did not run on the engine"
    for attempt in checks["libraries"]["facts"].get("attempts", []):
        if attempt["outcome"] == LOADED and attempt["source"] not in ("wheel", "torch"):
            yield f"{attempt['library']} came from the {attempt['source']}, not from a dependency"


def main(wheel):
    name = WheelName.of(Path(wheel))
    shown = subprocess.run([*INSTALLED, "--version"], stdout=subprocess.PIPE, text=True).stdout
    if shown.split() != ["flexspec", name.version]:
        sys.exit(f"{name.version} is not what is installed: {shown.strip() or 'nothing'}")
    card = card_for(name)
    # The first run also compiles the emulated kernels.
    command = [*INSTALLED, "doctor", "--run", "--json", "--timeout=180"]
    done = subprocess.run(command, env=environment(card), stdout=subprocess.PIPE)
    if found := list(problems(json.loads(done.stdout))):
        sys.exit("\n".join(found))
    print(f"{name.version} decodes correctly on an emulated sm_{card.arch}")


if __name__ == "__main__":
    main(*sys.argv[1:])
