"""A mask whose fill is finite, such as −10⁹, made to hide its elements as −∞ does wherever that gives the same.

It does if their powers underflow to 0. A first pass tells, from the largest magnitudes among the operands and from
whether each row shows an element. The mask m then hides as `m or doubt`, so in doubt every element counts.
A stored bias may be such a mask too, where it is very low.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from nautilus.errors import Unsupported
from nautilus.ir import build
from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import FALSE, TRUE, Rewriter, apply, conjuncts, joined, load, where
from nautilus.ir.expr import Const, Expr, Load, Map, Reduce, Tensor, is_const, is_map, outside_reductions, walk
from nautilus.ir.sizes import Bucket
from nautilus.schedules.assume import exponent_of
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.schedules.regions import Member, name_apart, region_of
from nautilus.schedules.tables import with_tables
from nautilus.schedules.underflow import Underflow, filled_select, masks_in

LEAST_POWERS, POWERS_FOR_EACH_BIAS = 1 << 22, 8
HIDING_BIAS = -6e4  # which the least float16 is below


def with_fills_hidden(stage: Program) -> list[Program] | None:
    """Stages that do the same: some that measure, and one in which such masks hide."""
    steps = [step for step in stage.steps if isinstance(step, Definition | Update)]
    if not _powers([step.body for step in steps], stage.bucket):
        return None
    bodies = list(map(Rewriter(after=_as_select), (step.body for step in steps)))
    biases = {bias: _as_mask(bias) for bias in _biases(_powers(bodies, stage.bucket), stage.bucket)}
    bodies = [build.replace(body, biases) for body in bodies]
    needs, hiding = list[Expr](), set[Expr]()
    for power in filter(masks_in, _powers(bodies, stage.bucket)):
        with suppress(Unsupported):
            proof = Underflow(power, stage.bucket)
            needs += proof.needs
            hiding |= {power, *proof.peaks}
    doubted = ~joined("and", dict.fromkeys(needs), TRUE)
    if not hiding or doubted is TRUE:
        return None
    flag = Tensor.dense(name_apart(f"{stage.name}_doubt", steps), (), torch.bool)
    rewrite = _hidden(hiding, FALSE if doubted is FALSE else load(flag, ()))
    plain = Rewriter({mask: bias for bias, mask in biases.items()}.get)
    last = [replace(step, body=plain(rewrite(body))) for step, body in zip(steps, bodies, strict=True)]
    *measuring, hidden = (region_of(group, stage) for group in (*_measuring(flag, doubted), last))
    return [*measuring, *(with_tables(hidden) or [hidden])]


def _as_select(node: Expr) -> Expr:
    """Arithmetic on a mask and constants alone, such as `(1 - mask) * -1e9`, as a choice between two constants."""
    if not isinstance(node, Map) or node.op == "where" or node.dtype == torch.bool:
        return node
    if is_map(node, "sub") and filled_select(negated := _as_select(-node.args[1])):
        return node.args[0] + negated
    varying = [arg for arg in node.args if not isinstance(arg, Const)]
    if len(varying) != 1:
        return node
    condition, *values = varying[0].args if is_map(varying[0], "where") else (varying[0], TRUE, FALSE)
    if condition.dtype != torch.bool or not all(isinstance(value, Const) for value in values):
        return node
    first, second = (build.replace(node, {varying[0]: value}) for value in values)
    return where(condition, first, second) if isinstance(first, Const) and isinstance(second, Const) else node


def _powers(bodies: list[Expr], bucket: Bucket) -> list[Expr]:
    """The large powers of products that reductions read."""
    terms = walk(*(node.body for node in walk(*bodies) if isinstance(node, Reduce)))
    powers = (node for node in terms if is_map(node, "exp", "exp2") and bucket.volume(node.free) >= LEAST_POWERS)
    return [power for power in powers if any(map(is_contraction, walk(power)))]


def _biases(powers: list[Expr], bucket: Bucket) -> Iterator[Expr]:
    """The matrices that are added to the products under a power with no other mask, each to many of them."""
    for power in powers:
        if masks_in(power) or any(is_const(node, -math.inf) for node in outside_reductions(power)):
            continue
        for total in (node for node in walk(power) if is_map(node, "add")):
            sides = [side for node in filter(is_contraction, walk(total)) for side in node.args[0].args]
            for term in (term for term in total.args if sides and isinstance(stored_value(term), Load)):
                is_matrix = not any(term.free <= side.free for side in sides)
                if is_matrix and bucket.volume(term.free) * POWERS_FOR_EACH_BIAS <= bucket.volume(power.free):
                    yield term


def _as_mask(bias: Expr) -> Expr:
    """The same value, in two branches that each have a bound."""
    hides = bias <= HIDING_BIAS
    return where(hides, apply("min", bias, HIDING_BIAS), where(hides, 0, bias))


def _hidden(hiding: set[Expr], doubt: Expr) -> Rewriter:
    def kept(value: Expr, fill: float, masks: Iterable[Expr]) -> Expr:
        return where(joined("and", (part | doubt for mask in masks for part in conjuncts(mask)), TRUE), value, fill)

    def hide(node: Expr) -> Expr | None:
        if node not in hiding:
            return None
        (operand,) = map(rewrite, node.args)
        if isinstance(node, Reduce):
            return node.with_args((kept(operand, -math.inf, masks_in(operand)),))
        power = node.with_args((operand,))
        masks = masks_in(power)
        for gap in (part for part in outside_reductions(operand) if is_map(part, "sub")):
            score, peak = gap.args
            if isinstance(peak, Reduce) and exponent_of(power, peak.axis) is score and masks_in(score) == masks:
                # The maximum and the power then share one tile.
                return build.replace(power, {gap: kept(score, -math.inf, masks) - peak})
        return kept(power, 0, masks)

    rewrite = Rewriter(hide)
    return rewrite


def _measuring(flag: Tensor, doubted: Expr) -> list[list[Member]]:
    """A kernel is split along one loop, so each length has a stage. The last of them sets the flag."""
    lengths: dict[object, list[Reduce]] = {}
    for node in (node for node in outside_reductions(doubted) if isinstance(node, Reduce)):
        lengths.setdefault(node.axis.size, []).append(node)
    early = list(lengths.values())[:-1]
    stored = {
        node: Tensor.dense(f"{flag.name}_{length}_{n}", (), node.dtype)
        for length, group in enumerate(early)
        for n, node in enumerate(group)
    }
    groups: list[list[Member]] = [[Definition(stored[node], node) for node in group] for group in early]
    setting = Definition(flag, build.replace(doubted, {node: load(tensor, ()) for node, tensor in stored.items()}))
    return groups if doubted is FALSE else [*groups, [setting]]
