CPU_ROUTE = "For the torch backend alone, which needs no compiler: --config-settings=cuda_arch=none"


class BuildError(Exception):
    """A build cannot go on. The message says why, and what to do."""
