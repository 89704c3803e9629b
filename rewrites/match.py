"""A quick look for any match of any rule, which spares most small regions the e-graph."""

from collections.abc import Sequence
from typing import Any

from nautilus.rewrites.nodes import Graph
from nautilus.rewrites.patterns import REDUCTIONS, Condition, Pattern, Rewrite, Rule


def may_fire(graph: Graph, rules: Sequence[Rule]) -> bool:
    """False only if no rule matches the terms as they are written."""
    summed = {node.labels[0] for node in graph.nodes if node.op == "sum"}
    cases = [case for rule in rules for case in rule.cases]
    return any(
        _fires(graph, case, place, summed)
        for place, node in enumerate(graph.nodes)
        for case in cases
        if case.left.op == node.op
    )


def _fires(graph: Graph, case: Rewrite, place: int, summed: set[int]) -> bool:
    bound: dict[Pattern, Any] = {}
    if not _matches(graph, case.left, place, bound):
        return False
    # An axis that only the conditions mention is that of some sum around the match.
    around = {c.args[1] for c in case.conditions if c.kind == "summed"} - bound.keys()
    choices = [bound | dict.fromkeys(around, axis) for axis in summed] if around else [bound]
    return any(all(_may_hold(graph, condition, values) for condition in case.conditions) for values in choices)


def _matches(graph: Graph, pattern: Pattern, place: int, bound: dict[Pattern, Any]) -> bool:
    node = graph.nodes[place]
    if bound.setdefault(pattern, place) != place:
        return False
    if pattern.is_constant:
        return node.op == "number" and (bool(pattern.name) or node.labels[0] == pattern.value)
    if pattern.name or pattern.op != node.op:
        return bool(pattern.name)
    parts = pattern.args
    if node.op in REDUCTIONS:
        if bound.setdefault(parts[0], node.labels[0]) != node.labels[0]:
            return False
        parts = parts[2:]
    return all(_matches(graph, part, arg, bound) for part, arg in zip(parts, node.args, strict=True))


def _may_hold(graph: Graph, condition: Condition, bound: dict[Pattern, Any]) -> bool:
    if condition.kind in ("free_of", "depends_on"):
        term, axis = (bound[arg] for arg in condition.args)
        return bool(graph.free[term] & axis) == (condition.kind == "depends_on")
    return True
