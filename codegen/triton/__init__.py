"""The Triton generator."""

from nautilus.codegen.triton.building import build_job
from nautilus.codegen.triton.statements import generate

__all__ = ["build_job", "generate"]
