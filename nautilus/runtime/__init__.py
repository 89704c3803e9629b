"""Loading generated modules, for a GPU or for Triton's interpreter."""

from nautilus.runtime.folders import cache_dir
from nautilus.runtime.loading import load

__all__ = ["cache_dir", "load"]
