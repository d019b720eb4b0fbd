"""What blocks a run, and the fix. This imports only the standard library and `system`: native code
and other packages are tried in child processes."""

from .examination import examine
from .finding import Finding

__all__ = ["Finding", "examine"]
