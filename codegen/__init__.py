"""From a tile program to source: the kernels of each back end, and the host code that launches them."""

from nautilus.codegen.backends import build, build_job, kernel_name, kernel_source
from nautilus.codegen.host import module_source
from nautilus.codegen.interface import Resources
from nautilus.codegen.liveness import scratch_bytes

__all__ = ["Resources", "build", "build_job", "kernel_name", "kernel_source", "module_source", "scratch_bytes"]
