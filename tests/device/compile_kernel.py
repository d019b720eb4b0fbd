"""What the card runs at a kernel's first launch: compile_kernel LIBRARY KERNEL OUTPUT."""

import os
import re
import sys
import tempfile
from pathlib import Path

from flexspec.system.arch import serves
from wheels.cache import key_of

from .ptx import UnsupportedError, parse_kernel
from .tools import build_library, cuobjdump, kernel_cache, output_of
from .translate import translate


def cubin_archs(library):
    return {int(arch) for arch in re.findall(r"sm_(\d+)\.cubin", cuobjdump("-lelf", library))}


def cuda_symbols(library, which):
    listing = output_of("nm", "--dynamic", which, library)
    return set(re.findall(r" (_*cu[A-Za-z]\w+)", listing))


def check_library(library, cache):
    arch = int(os.environ["EMULATED_ARCH"])
    if not any(serves(built, arch) for built in cubin_archs(library)):
        raise UnsupportedError(f"{library} has no cubin for sm_{arch}")
    # A call that the card lacks would reach NVIDIA's library and fail quietly there.
    lacking = cuda_symbols(library, "--undefined-only") - cuda_symbols(
        cache / "driver" / "libcuda.so.1", "--defined-only"
    )
    if lacking:
        raise UnsupportedError(f"not implemented: {', '.join(sorted(lacking))}")


def main(library, name, output):
    cache = Path(os.environ["EMULATED_CACHE"])
    check_library(library, cache)
    source = translate(parse_kernel(cuobjdump("-ptx", library), name))
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        file, link = Path(scratch, "kernel.cc"), Path(scratch, "link")
        file.write_text(source)
        # Keyed by content, so that a rebuilt engine pays only for the kernels that changed.
        link.symlink_to(build_library(kernel_cache(cache) / f"{key_of(source)}.so", "-w", file))
        link.replace(output)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UnsupportedError as error:
        sys.exit(f"emulated device: {error}")
