"""The CUDA generator: Hopper kernels in which one warp feeds the tensor cores of the others."""

from nautilus.codegen.cuda.building import build_job
from nautilus.codegen.cuda.kernel import generate

__all__ = ["build_job", "generate"]
