"""Loop bounds from masks: the stretch of a loop that can matter, and the stretch in which no mask bites."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
import z3

from nautilus.ir import smt
from nautilus.ir.affine import linear
from nautilus.ir.build import FALSE, TRUE, apply, conjuncts, const, joined, replace, where
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, is_const, is_map, walk
from nautilus.ir.graph import Fold, Graph, Role
from nautilus.ir.ops import REDUCERS, identity
from nautilus.ir.sizes import at_most
from nautilus.ir.tile import Collapse, Dot, Inside, Var
from nautilus.schedules.assume import under_mask

LARGEST_CONSTANT = 2**48  # z3's integers never wrap, but a bound made from `sys.maxsize` would


@dataclass(frozen=True)
class Interval:
    """A condition holds only from `first` to `last` inclusive; None is no bound. If `exact`, it holds all through."""

    first: Expr | None = None
    last: Expr | None = None
    exact: bool = False

    def __and__(self, other: "Interval") -> "Interval":
        first, last = _tighter("max", self.first, other.first), _tighter("min", self.last, other.last)
        return Interval(first, last, self.exact and other.exact)

    def __or__(self, other: "Interval") -> "Interval":
        first = self.first and other.first and apply("min", self.first, other.first)
        last = self.last and other.last and apply("max", self.last, other.last)
        no_gap = self.first is other.first is None or self.last is other.last is None
        return Interval(first, last, self.exact and other.exact and no_gap)

    def holds(self, axis: Axis) -> Expr:
        return (self.first <= axis if self.first else TRUE) & (axis <= self.last if self.last else TRUE)

    @property
    def bounded(self) -> bool:
        return self.first is not None or self.last is not None


def _tighter(op: str, a: Expr | None, b: Expr | None) -> Expr | None:
    return apply(op, a, b) if a and b else a or b


EVERYWHERE = Interval(exact=True)


@dataclass(frozen=True)
class Visibility:
    """Outside `visible` a fold's steps change nothing, nor do they unless `needed`. Inside `clear`, `facts` hold.

    Where the scalar `lifted` holds, as it seldom does, the whole axis is visible.
    """

    visible: Interval
    clear: Interval
    facts: Mapping[Expr, Expr]
    needed: Expr
    lifted: Expr = FALSE


def _at_least(value: Expr, bound: Expr, axis: Axis) -> Interval:
    """Where `value >= bound`, for a bound that is free of `axis`."""
    form = linear(value)
    running = [atom for atom in form.terms if axis in atom.free]
    if len(running) != 1 or not isinstance(step := form.terms[running[0]], int):
        return Interval()
    atom, slack = running[0], form.without(running[0]).expr() - bound
    if step > 0:
        least = -(slack // step)
        if atom is axis:
            return Interval(first=least, exact=True)
        return _at_least(atom.args[0], least * atom.args[1], axis) if _divides(atom) else Interval()
    most = slack // -step
    if atom is axis:
        return Interval(last=most, exact=True)
    if is_map(atom, "abs"):
        return _at_least(atom.args[0], -most, axis) & _at_least(-atom.args[0], -most, axis)
    return _at_least(-atom.args[0], 1 - (most + 1) * atom.args[1], axis) if _divides(atom) else Interval()


def _divides(atom: Expr) -> bool:
    return is_map(atom, "floordiv") and isinstance(atom.args[1], Const) and at_most(1, atom.args[1].value)


def _interval(condition: Expr, axis: Axis) -> Interval:
    if not isinstance(condition, Map):
        return Interval()
    if condition.op in ("and", "or"):
        first, second = (_interval(arg, axis) for arg in condition.args)
        return first & second if condition.op == "and" else first | second
    if condition.op not in ("lt", "le", "eq") or condition.args[0].dtype != torch.int64:
        return Interval()
    gap = condition.args[1] - condition.args[0]
    found = _at_least(gap, const(int(condition.op == "lt")), axis)
    return found & _at_least(-gap, const(0), axis) if condition.op == "eq" else found


def refute(condition: Expr, axis: Axis, found: Interval) -> str | None:
    """None if z3 proves that `found` is right for `condition` at all sizes. Otherwise, why not."""
    with smt.LOCK:
        encode = smt.Encoder()
        holds, between = encode(condition), encode(found.holds(axis))
        return encode.refute(holds == between if found.exact else z3.Implies(holds, between))


def has_huge_numbers(condition: Expr) -> bool:
    numbers = (node.value for node in walk(condition) if isinstance(node, Const) and isinstance(node.value, int))
    return any(abs(number) > LARGEST_CONSTANT for number in numbers)


@lru_cache(maxsize=1024)
def interval(condition: Expr, axis: Axis) -> Interval:
    """The proved interval of `axis` in which `condition` can hold."""
    if has_huge_numbers(condition):
        return Interval()
    found = _interval(condition, axis)
    return found if found.bounded and refute(condition, axis, found) is None else Interval()


def _negated(condition: Expr) -> Expr:
    if isinstance(condition, Map) and condition.op in ("and", "or"):
        return apply("or" if condition.op == "and" else "and", *map(_negated, condition.args))
    return condition.args[0] if is_map(condition, "not") else ~condition


def holding(condition: Expr, lanes: Expr = TRUE) -> dict[Expr, Expr]:
    """The facts that follow if `condition` holds in just those lanes."""
    return {condition: lanes, ~condition: ~lanes, _negated(condition): ~lanes}


def pushed(condition: Expr) -> Expr:
    """`condition` with its negations moved inwards."""
    if is_map(condition, "not"):
        return _negated(pushed(condition.args[0]))
    return condition.with_args(tuple(map(pushed, condition.args))) if is_map(condition, "and", "or") else condition


def masked_value(node: Expr, is_fill: Callable[[Expr], bool]) -> tuple[Expr, Expr, Expr] | None:
    """Of a select with a fill: the condition under which a value is shown, that value, and the fill."""
    if is_map(node, "where") and node.dtype.is_floating_point:
        condition, first, second = node.args
        for shown, value, fill in ((condition, first, second), (~condition, second, first)):
            if is_fill(fill):
                return pushed(shown), value, fill
    return None


def _changes_nothing(step: Expr, facts: Mapping[Expr, Expr]) -> bool:
    if isinstance(step, Dot):
        *operands, onto = step.args
        is_zero = any(is_const(under_mask(side, facts), 0) for side in operands)
        return is_zero and (not isinstance(onto, Dot) or _changes_nothing(onto, facts))
    assert isinstance(step, Collapse)
    return is_const(under_mask(step.args[0], facts), identity(REDUCERS[step.op].combine, step.dtype))


def _requirements(step: Expr, axis: Axis) -> list[Expr]:
    """Conditions that must all hold for an element to matter to `step`."""
    found = []
    selects = (node for node in walk(step) if is_map(node, "where"))
    of_values = (node for node in selects if node.dtype != torch.int64 or step.dtype == torch.int64)  # not of indices
    for condition in dict.fromkeys(node.args[0] for node in of_values):
        if axis in condition.free and not isinstance(condition, Inside):
            for hidden, shown in ((FALSE, condition), (TRUE, ~condition)):
                if _changes_nothing(step, {condition: hidden, Inside(axis): TRUE}):
                    found += conjuncts(pushed(shown))
    return found


def _is_cheap(condition: Expr) -> bool:
    return not any(isinstance(node, Var | Dot | Collapse) for node in walk(condition))


def _all(conditions: Iterable[Expr]) -> Expr:
    return joined("and", dict.fromkeys(conditions), TRUE)


@lru_cache(maxsize=8)  # the families of one layout share its graph
def visibility(graph: Graph, fold: Fold, by_lanes: bool) -> Visibility:
    """Unless `by_lanes`, no bound depends on a tile of data."""
    axis = fold.axis

    def bounds(condition: Expr) -> Interval:
        return interval(condition, axis) if by_lanes or not _reads_tiles(condition, graph) else Interval()

    steps = [graph.steps[state.var] for state in fold.states]
    alternatives = (arg for node in walk(*steps) if is_map(node, "or") for arg in node.args)
    flags: dict[Expr, Expr] = {arg: FALSE for arg in alternatives if isinstance(arg, Fetch) and not arg.free}
    required = [list(filter(_is_cheap, _requirements(replace(step, flags), axis))) for step in steps]
    visible: Interval | None = None
    for conditions in required:
        own = EVERYWHERE
        for condition in conditions:
            own &= bounds(condition)
        visible = own if visible is None else visible | own
    clear, facts = EVERYWHERE, dict[Expr, Expr]()
    for condition in dict.fromkeys(c for conditions in required for c in conditions):
        if (found := bounds(condition)).exact:
            clear &= found
            facts |= holding(condition)
    unsettled = [[c for c in conditions if c not in facts] for conditions in required]
    needed = joined("or", dict.fromkeys(map(_all, unsettled)), TRUE)
    visible = visible or EVERYWHERE
    if wanted := _block_mask(graph):
        visible &= Interval(last=where(wanted, const(axis.size - 1), -1))
    lifted = joined("or", flags, FALSE)
    return Visibility(visible, clear, facts, needed | lifted, lifted)


def _block_mask(graph: Graph) -> Expr | None:
    """A condition without which a block stores nothing that a loop has computed, and which may hide whole blocks."""
    parts = [part for store in graph.stores for part in (store.offset, store.value, store.mask)]
    indices = (node for node in graph.nodes if is_map(node, "checked"))
    if any(isinstance(node, Var) for node in walk(*indices)):  # these are checked even where they are not used
        return None
    for condition in dict.fromkeys(node.args[0] for node in walk(*parts) if is_map(node, "where")):
        if (
            not _is_cheap(condition)
            or not condition.free
            or not condition.free <= set(graph.axes(Role.POINT, Role.TILED))
        ):
            continue
        tiled = condition.free.intersection(graph.axes(Role.TILED))
        for shown, hidden in ((condition, FALSE), (pushed(~condition), TRUE)):
            across = (
                len(tiled) > 1 and not _reads_tiles(shown, graph) and any(interval(shown, a).bounded for a in tiled)
            )
            left = walk(*(replace(part, {condition: hidden}) for part in parts))
            if (across or not tiled) and not any(isinstance(node, Var) for node in left):
                return shown
    return None


def _reads_tiles(condition: Expr, graph: Graph) -> bool:
    loads = (node for node in walk(condition) if isinstance(node, Fetch))
    return any(graph.roles[axis] != Role.POINT for node in loads for axis in node.free)


def reads_memory(condition: Expr) -> bool:
    return any(isinstance(node, Fetch) for node in walk(condition))
