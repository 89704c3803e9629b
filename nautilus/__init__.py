"""Nautilus: plain PyTorch mathematics in, tuned GPU kernels out."""

from typing import TYPE_CHECKING, Any

from nautilus.collector import without_collection
from nautilus.errors import NautilusError

if TYPE_CHECKING:
    from nautilus.api import compile, explain, recurrence

__all__ = ["NautilusError", "compile", "explain", "recurrence"]


def __getattr__(name: str) -> Any:
    # Loading Dynamo and the solvers takes seconds, which processes that need only a submodule should not pay.
    if name in __all__:
        with without_collection():  # which would walk the growing heap again and again, and free nothing
            from nautilus import api

        return getattr(api, name)
    raise AttributeError(f"module 'nautilus' has no attribute {name!r}")
