"""A choice between products by position. Where it is known to go one way, a loop leaves out the other product."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nautilus.ir import build
from nautilus.ir.build import FALSE, TRUE
from nautilus.ir.expr import Expr, is_map, walk
from nautilus.ir.graph import Fold, Graph
from nautilus.ir.tile import Collapse, Dot, Var
from nautilus.schedules.masks import Interval, Visibility, interval


def _products(steps: Sequence[Expr], facts: Mapping[Expr, Expr]) -> int:
    return sum(isinstance(node, Dot) for node in walk(*(build.replace(step, facts) for step in steps)))


def drops_products(graph: Graph, fold: Fold, facts: Mapping[Expr, Expr]) -> bool:
    steps = [graph.steps[state.var] for state in fold.states]
    return bool(facts) and _products(steps, facts) < _products(steps, {})


def settled(graph: Graph, fold: Fold, seen: Visibility, share: Callable[[Interval], float]) -> Visibility:
    """`seen`, with its clear stretch cut down to where such choices are settled, if most of it is then left."""
    steps = [graph.steps[state.var] for state in fold.states]
    multiplying = set[Expr]()
    for node in walk(*steps):
        if isinstance(node, Dot) or not multiplying.isdisjoint(node.args):
            multiplying.add(node)
    choices = (node for node in walk(*steps) if is_map(node, "where") and node in multiplying)
    for condition in dict.fromkeys(node.args[0] for node in choices):
        if fold.axis not in condition.free or any(isinstance(n, Var | Dot | Collapse) for n in walk(condition)):
            continue
        for holds, value in ((condition, TRUE), (~condition, FALSE)):
            facts = {**seen.facts, condition: value}
            if condition in seen.facts or _products(steps, facts) == _products(steps, seen.facts):
                continue
            found = interval(holds, fold.axis)
            if found.exact and share(seen.clear & found) > share(seen.clear) / 2:
                seen = replace(seen, clear=seen.clear & found, facts=facts)
    return seen
