"""PyTorch's symbolic integers as plain sympy sizes."""

from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from nautilus.errors import Unsupported
from nautilus.frontend.names import Names
from nautilus.ir.sizes import Size, normal

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Pow": sympy.Pow,
    "PowByNatural": sympy.Pow,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Mod": sympy.Mod,
    "PythonMod": sympy.Mod,
    "FloorDiv": lambda a, b: sympy.floor(a / b),
    "CleanDiv": lambda a, b: sympy.floor(a / b),
    "Identity": lambda a: a,
}


class Symbols:
    """The symbols that a program's inputs determine, and their values in the call that was captured."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._ours: dict[sympy.Symbol, sympy.Symbol] = {}
        self.hints: dict[sympy.Symbol, int] = {}

    def bind(self, number: Any, name: str) -> sympy.Symbol | None:
        """The new symbol for `number`, if that is a bare symbol and was not met before."""
        if not isinstance(number, torch.SymInt):
            return None
        node: Any = number.node
        theirs, hint = node.expr, node.hint
        if not theirs.is_Symbol or theirs in self._ours or hint is None:
            return None
        positive = {"positive": True} if node.shape_env.bound_sympy(theirs).lower >= 1 else {}
        symbol = self._ours[theirs] = sympy.Symbol(self._names.fresh(name), integer=True, **positive)
        self.hints[symbol] = int(hint)
        return symbol

    def size(self, number: Any) -> Size:
        if isinstance(number, torch.SymInt):
            return normal(self._translated(number.node.expr))
        return normal(number if isinstance(number, int) else self._translated(number))

    def sizes(self, numbers: Iterable[Any]) -> tuple[Size, ...]:
        return tuple(map(self.size, numbers))

    def difference(self, first: Any, second: Any) -> Size:
        """`first - second`, in which symbols that we do not know may cancel."""
        minuend, subtrahend = (n.node.expr if isinstance(n, torch.SymInt) else n for n in (first, second))
        return self.size(minuend - subtrahend)

    def _translated(self, expr: sympy.Expr) -> sympy.Expr:
        if expr.is_Integer:
            return expr
        if expr in self._ours:
            return self._ours[expr]
        function = _FUNCTIONS.get(type(expr).__name__)
        if function is None:
            raise Unsupported(f"the size {expr} does not follow from the shapes of the inputs")
        return function(*map(self._translated, expr.args))
