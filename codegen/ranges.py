"""The values that a kernel's integers can take, in any lane and at any size of the bucket.

They decide which int64 arithmetic may be done in 32 bits, and which divisions need no correction for a sign.
"""

from collections import defaultdict
from itertools import count

import torch

from nautilus.ir import affine
from nautilus.ir.expr import Axis, Const, Expr, is_map, walk
from nautilus.ir.sizes import Bucket, Size, at_most, exact_quotient, power_of_two_above
from nautilus.ir.tile import BLOCK, Assign, Collapse, Enter, First, Kernel, Loop, Var, statements

Range = tuple[int, int]
# Short of 2**31, so that a loop's counter may run a few pipelined steps past its end.
_NARROW = 2**31 - 2**24


def _of_type(dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return 0, 1
    limits = torch.iinfo(torch.int64 if dtype.is_floating_point else dtype)
    return limits.min, limits.max


class Ranges:
    """An axis or a variable has one range for the whole kernel: that of everything that it is ever set to."""

    def __init__(self, kernel: Kernel, bucket: Bucket) -> None:
        self.kernel, self.bucket = kernel, bucket
        self._set: dict[Expr, Range] = {BLOCK: (0, max(self._of_size(kernel.blocks)[1] - 1, 0))}
        self._found: dict[Expr, Range] = {}
        self._settings: dict[Expr, list[Enter | Loop | Assign]] = defaultdict(list)
        settings = [s for s in statements(kernel.body) if isinstance(s, Enter | Loop | Assign)]
        targets = [s.var if isinstance(s, Assign) else s.axis for s in settings]
        integers = [(target, s) for target, s in zip(targets, settings, strict=True) if target.dtype == torch.int64]
        for target, setting in integers:
            self._settings[target].append(setting)
        for sweep in count():
            before = dict(self._set)
            for target, setting in integers:
                self._include(target, self._given(setting), give_up=sweep > 1)
            if self._set == before:
                break

    def _include(self, target: Expr, values: Range, give_up: bool) -> None:
        old = self._set.get(target, values)
        new = min(old[0], values[0]), max(old[1], values[1])
        self._set[target] = _of_type(torch.int64) if give_up and new != old else new
        if new != old:
            self._found.clear()

    def _given(self, setting: Enter | Loop | Assign) -> Range:
        if isinstance(setting, Assign):
            return self._scalar(setting.value)
        tile, (low, high) = self.kernel.tiles[setting.axis], self._scalar(setting.start)
        if isinstance(setting, Loop):
            high = max((self._scalar(setting.stop)[1] - 1) // tile * tile, low)
        return low, min(high + tile - 1, 2**63 - 1)

    def _scalar(self, expr: Expr) -> Range:
        """Symbolic bounds know that `block // n` is small when the grid is a multiple of n; numbers do not."""
        low, high = self.of(expr)
        symbolic = not isinstance(self.kernel.blocks, int) and not expr.free
        found = symbolic and affine.bounds(expr, lambda e: (0, self.kernel.blocks - 1) if e is BLOCK else None)
        if not found:
            return low, high
        return max(low, self._of_size(found[0])[0]), min(high, self._of_size(found[1])[1])

    def of(self, expr: Expr) -> Range:
        def unknown(node: Expr) -> bool:
            return node not in self._found and not node.dtype.is_floating_point and node.dtype != torch.bool

        if expr not in self._found:
            for node in walk(expr, enter=unknown):
                if node not in self._found:
                    self._found[node] = self._derived(node) if unknown(node) else _of_type(node.dtype)
        return self._found[expr]

    def _derived(self, node: Expr) -> Range:
        operands = [self._found[arg] for arg in node.args]
        found: tuple[Size, Size] | None
        if isinstance(node, Axis | Var):
            found = self._set.get(node)
        elif isinstance(node, First):
            found = self._set.get(node.axis)
        elif isinstance(node, Const):
            found = self._of_size(node.value)
        elif isinstance(node, Collapse):
            terms = self.kernel.tiles[node.axis] if node.op == "sum" else 1
            found = None if node.op == "prod" else (operands[0][0] * terms, operands[0][1] * terms)
        elif is_map(node, "abs"):
            found = 0, max(map(abs, operands[0]))
        elif is_map(node, "or", "xor") and all(low >= 0 for low, _ in operands):
            found = 0, power_of_two_above(max(high for _, high in operands) + 1) - 1
        else:
            found = affine.bounds(node, lambda e: None if e is node else self._found[e])
        least, most = _of_type(node.dtype)
        return (int(found[0]), int(found[1])) if found and least <= found[0] and found[1] <= most else (least, most)

    def _of_size(self, size: Size) -> Range:
        if isinstance(size, int):
            return size, size
        bounded = size.free_symbols <= self.bucket.hints.keys()
        largest = self.bucket.largest(size) if bounded else 2**63 - 1
        return 1 if at_most(1, size) else 0 if at_most(0, size) else -largest, largest

    def narrow(self, *exprs: Expr) -> bool:
        """Whether all of these fit in int32."""
        limits = ((self.of(expr), _NARROW if isinstance(expr, Axis) else 2**31) for expr in exprs)
        return all(-limit <= low and high < limit for (low, high), limit in limits)

    def starts_on(self, axis: Axis, multiple: int) -> bool:
        """Whether every tile of `axis` is known to begin at a multiple of `multiple`."""
        return all(
            self.kernel.tiles[axis] % multiple == 0 if isinstance(s, Loop) else self._divides(multiple, s.start)
            for s in self._settings[axis]
            if not isinstance(s, Assign)
        )

    def _divides(self, divisor: int, expr: Expr) -> bool:
        form = affine.linear(expr)
        rest = [atom for atom, coefficient in form.terms.items() if exact_quotient(coefficient, divisor) is None]
        return exact_quotient(form.constant, divisor) is not None and all(self._divides_atom(divisor, a) for a in rest)

    def _divides_atom(self, divisor: int, atom: Expr) -> bool:
        if is_map(atom, "min", "max", "where"):
            return all(self._divides(divisor, choice) for choice in atom.args[-2:])
        match self._settings.get(atom):
            case [Assign(_, value)]:
                return self._divides(divisor, value)
        return False
