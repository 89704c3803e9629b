"""The CUDA generator: Hopper kernels, run either by warpgroups that one warp feeds or by each warp on its own."""

from nautilus.codegen.cuda.building import build_job
from nautilus.codegen.cuda.kernel import generate

__all__ = ["build_job", "generate"]
