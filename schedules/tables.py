"""A mask made of data, summed up first in a table of its blocks, from which a loop tells the tiles that it can skip.

The mask m becomes `m and table`, which is equal to it, since the table holds whether any of m does in each block.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Program, Update, axes_of
from nautilus.ir.build import (
    TRUE,
    Rewriter,
    cast,
    conjuncts,
    factors,
    fresh_axis,
    joined,
    load,
    reduce,
    substitute,
    where,
)
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_const, is_map, reduces, walk
from nautilus.ir.sizes import Bucket, ceil_div
from nautilus.schedules.canonical import canonical
from nautilus.schedules.masks import masked_value
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import Member, name_apart, region_of

BLOCK, SHORTEST_LOOP = 128, 1024


def with_tables(stage: Program) -> list[Program] | None:
    """Stages that do the same: one for the table of each mask on a long product, and one that reads those."""
    steps = [step for step in stage.steps if isinstance(step, Definition | Update)]
    before: list[list[Member]] = []
    entries: dict[Expr, Expr] = {}
    for mask, cut in dict(_masks(steps, stage.bucket)).items():
        table = _table(mask, cut, name_apart(f"{stage.name}_blocks{len(before)}", steps))
        before.append([table])
        entries[mask] = load(table.tensor, (axis // BLOCK if axis in cut else axis for axis in in_order(mask.free)))

    def with_entry(node: Expr) -> Expr:
        if select := _select(node):
            shown, value, fill = select
            for part in conjuncts(shown):
                mask, axes = canonical(part)
                if mask in entries:
                    shown &= substitute(entries[mask], dict(zip(in_order(mask.free), axes, strict=True)))
            return node if shown is select[0] else where(shown, value, fill)
        return node

    rewrite = Rewriter(after=with_entry)
    last = [replace(step, body=rewrite(step.body)) for step in steps]
    return [region_of(group, stage) for group in (*before, last)] if before else None


def _select(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    return masked_value(node, lambda fill: is_const(fill, 0) or is_const(fill, -math.inf))


def _masks(steps: list[Definition | Update], bucket: Bucket) -> Iterator[tuple[Expr, frozenset[Axis]]]:
    """Each mask in its canonical form, with those of its axes that a product cuts into tiles."""
    for product in (node for node in walk(*(step.body for step in steps)) if isinstance(node, Reduce)):
        along = product.axis
        if not is_contraction(product) or bucket.typical(along.size) < SHORTEST_LOOP:
            continue
        batch = frozenset.intersection(*(side.free for side in factors(product.body) if along in side.free))
        selects = filter(None, map(_select, walk(product.body)))
        for part in (part for shown, *_ in selects for part in conjuncts(shown) if _is_scattered(part, along, batch)):
            mask, axes = canonical(part)
            pairs = zip(in_order(mask.free), axes, strict=True)
            tiled = (own for own, axis in pairs if axis is along or axis not in batch)
            yield mask, frozenset(axis for axis in tiled if bucket.typical(axis.size) > BLOCK)


def _is_scattered(mask: Expr, along: Axis, batch: frozenset[Axis]) -> bool:
    """Whether it varies along a loop, by data that varies within a block."""
    nodes = list(walk(mask))
    if along not in mask.free or reduces(mask) or any(is_map(node, "checked") for node in nodes):
        return False
    lane = fresh_axis(BLOCK)
    within = {axis: fresh_axis(axis.size) * BLOCK + lane for axis in {along, *(mask.free - batch)}}
    return any(lane in substitute(node, within).free for node in nodes if isinstance(node, Load))


def _table(mask: Expr, cut: frozenset[Axis], name: str) -> Definition:
    axes = in_order(mask.free)
    table = Tensor.dense(name, (ceil_div(axis.size, BLOCK) if axis in cut else axis.size for axis in axes), torch.bool)
    lanes = {axis: fresh_axis(BLOCK) for axis in axes if axis in cut}
    at = {a: own * BLOCK + lanes[a] if a in cut else own for a, own in zip(axes, axes_of(table.shape), strict=True)}
    found = cast(joined("and", (at[axis] < axis.size for axis in lanes), TRUE) & substitute(mask, at), torch.int32)
    for lane in reversed(lanes.values()):
        found = reduce("max", lane, found)
    return Definition(table, found > 0)
