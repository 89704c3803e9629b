"""Algebra to equal algebras: rules, their proofs, saturation and extraction."""

from nautilus.rewrites.saturate import Limits
from nautilus.rewrites.search import are_equal, variants

__all__ = ["Limits", "are_equal", "variants"]
