"""Whether a result is as good as eager PyTorch's, both held against eager in a wider type."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from nautilus.cli.spec import Case
from nautilus.tuning.tensors import copy_of, holds_poison

WHOLE_FACTOR, ROW_FACTOR, LEAST_WHOLE, LEAST_ROW = 2, 5, 1e-5, 1e-4
NEAR_TIES = 0.01  # the share of an integer result that may differ, where eager and its wider self could
FEW_VALUES = 64  # below this many, eager's error may be small by luck


@dataclass(frozen=True)
class Truth:
    """Eager's results on a case, followed by its arguments as the call left them."""

    eager: list[Any]
    exact: list[Any]
    results: int
    before: list[Any]

    @classmethod
    def of(cls, case: Case) -> "Truth":
        args = tree_map(copy_of, case.args)
        results = tree_leaves(case.run(args))
        eager = [*results, *tree_leaves(args)]
        try:
            wide = case.widened()
            exact = tree_leaves((wide.run(wide.args), wide.args))
        except RuntimeError:  # the function names its types, or the wider call does not fit in memory
            exact = eager
        return cls(eager, exact, len(results), tree_leaves(tree_map(copy_of, case.args)))

    def complaint(self, results: Any, args: Any) -> str | None:
        """What is wrong with the results of another implementation, or with how it left its arguments."""
        got = tree_leaves(results)
        if len(got) != self.results:
            return f"it gives {len(got)} results, and eager {self.results}"
        for place, (ours, eager, exact) in enumerate(zip(got + tree_leaves(args), self.eager, self.exact, strict=True)):
            given = place - self.results
            if given >= 0 and _same(eager, self.before[given]):
                if not _same(ours, eager):
                    return f"it changes input {given}"
            elif found := self._difference(ours, eager, exact):
                return f"result {place} {found}" if given < 0 else f"input {given} {found}"
        return None

    def _difference(self, ours: Any, eager: Any, exact: Any) -> str | None:
        if not isinstance(eager, Tensor) or not isinstance(ours, Tensor):
            return None if _same(ours, eager) else f"is {type(ours).__name__}, and differs from eager's"
        if (ours.dtype, ours.shape, ours.device) != (eager.dtype, eager.shape, eager.device):
            return "is {}, and eager's {}".format(*(f"{t.dtype}{list(t.shape)} on {t.device}" for t in (ours, eager)))
        if holds_poison(ours):
            return "has elements that were never written"
        floats = [leaf for leaf in self.eager if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if not eager.is_floating_point():
            wrong, unsure = int(((ours != exact) & (ours != eager)).sum()), int((eager != exact).sum())
            allowed = unsure + NEAR_TIES * ours.numel() * bool(floats)
            return f"differs in {wrong} of {ours.numel()} elements" if wrong > allowed else None
        if (exact.isinf() & eager.isinf() & ours.isfinite()).any():
            return "is finite where eager is infinite"
        finite = eager.isfinite() & exact.isfinite()
        if not finite.any():
            return None
        if (finite & ~ours.isfinite()).any():
            return "is NaN or infinite where eager is finite"
        (whole, row), (eager_whole, eager_row) = _errors(ours, exact, finite), _errors(eager, exact, finite)
        unsure_of_eager = exact is eager or ours.numel() < FEW_VALUES
        rounding = max(torch.finfo(leaf.dtype).eps for leaf in floats) * unsure_of_eager
        if whole > max(WHOLE_FACTOR * max(eager_whole, rounding), LEAST_WHOLE):
            return f"has a relative error of {whole:.1e}, and eager {eager_whole:.1e}"
        if row > max(ROW_FACTOR * max(eager_row, rounding), LEAST_ROW):
            return f"has a row with a relative error of {row:.1e}, and eager {eager_row:.1e}"
        return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return type(a) is type(b) and bool(a == b)


def _errors(got: Tensor, exact: Tensor, finite: Tensor) -> tuple[float, float]:
    """The relative error of the whole, and of the worst row."""
    width, tiny = exact.shape[-1] if exact.ndim > 1 else 1, torch.finfo(got.dtype).smallest_normal
    off, size = (
        torch.linalg.vector_norm(torch.where(finite, values, 0).reshape(-1, width), dim=-1, dtype=torch.float64)
        for values in (got.to(exact.dtype) - exact, exact)
    )
    return float(off.norm() / (size.norm() + tiny)), float((off / (size.clamp(min=size.mean()) + tiny)).max())
