"""A value over a part of one of its axes, read through views so that one kernel serves every such part."""

from collections.abc import Callable
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Origin, Step, View, axes_of
from nautilus.ir.build import Rewriter, apply, cast, load, substitute
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, is_map
from nautilus.ir.sizes import normal

ALIGNED = 64  # elements, at a multiple of which any view may start


class Windows:
    """`made` collects the steps in running order. `fresh` gives a name that no tensor has yet."""

    def __init__(self, fresh: Callable[[str], str]) -> None:
        self.fresh = fresh
        self.made: list[Step] = []

    def view(self, like: Tensor, base: Tensor, offset: object) -> Tensor:
        view = replace(like, name=self.fresh(f"{base.name}_view"))
        self.made.append(View(view, base, normal(offset)))
        return view

    def starts(self, name: str, count: int, width: int, overlap: int, origin: Origin) -> list[Expr]:
        """Where each part starts, as loads. The first is `overlap` shorter than the others."""
        table = Tensor.dense(self.fresh(f"{name}_starts"), (count, ALIGNED), torch.int32)
        starts = apply("max", axes_of(table.shape)[0] * width - overlap, 0)
        self.made.append(Definition(table, cast(starts, torch.int32), origin))
        single = Tensor.dense(table.name, (), table.dtype)
        return [load(self.view(single, table, number * ALIGNED), ()) for number in range(count)]

    def windows(self, exprs: list[Expr], whole: Axis, part: Axis, start: int, first: Expr) -> list[Expr]:
        """`exprs` over the `part` of an axis that begins at `start`, which a kernel reads as `first`."""
        views: dict[tuple[Tensor, int], Tensor] = {}

        def shifted(node: Expr) -> Expr | None:
            if isinstance(node, Reduce) and whole not in node.free:
                return node
            if isinstance(node, Load) and [index for index in node.args if whole in index.free] == [whole]:
                dim, base = node.args.index(whole), node.tensor
                if (base, dim) not in views:
                    shape = (*base.shape[:dim], part.size, *base.shape[dim + 1 :])
                    views[base, dim] = self.view(replace(base, shape=shape), base, start * base.strides[dim])
                return Load(views[base, dim], tuple(inside if index is whole else index for index in node.args))
            if is_map(node, "eq") and node.args[0] is cast(whole, torch.int32) and whole not in node.args[1].free:
                return apply("eq", cast(inside, torch.int32), node.args[1] - first)
            return None

        inside, rewrite = Axis("inside", part.size), Rewriter(shifted)
        return [substitute(rewrite(expr), {inside: part, whole: part + cast(first, torch.int64)}) for expr in exprs]
