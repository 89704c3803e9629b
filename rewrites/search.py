"""From the terms of a region to a few different, equal ones."""

from collections.abc import Sequence

from nautilus.ir.expr import Expr, Reduce, is_map, walk
from nautilus.ir.sizes import Bucket
from nautilus.ir.space import Variant
from nautilus.rewrites.cost import work
from nautilus.rewrites.extract import extract
from nautilus.rewrites.match import may_fire
from nautilus.rewrites.membership import Membership
from nautilus.rewrites.nodes import MAX_AXES, Graph
from nautilus.rewrites.patterns import Purpose
from nautilus.rewrites.rules import RULES
from nautilus.rewrites.saturate import EGraph, Limits, saturate

LIMITS = Limits()
MAX_DEPTH = 150  # building and comparing terms recurses
CLEAR_GAIN = 0.9
# These pass an infinity on, unless it is only in a divisor, or is negative in an exponent.
PASSING = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "log", "cast", "exp", "exp2", "where")


def variants(terms: Sequence[Expr], bucket: Bucket, limits: Limits = LIMITS) -> tuple[list[Variant], tuple[str, ...]]:
    """Different terms equal to `terms`, the best first, and notes on why the search stopped. There is at least one.

    `reordered` forms other matrix products, `fused` has its normalisers outside its sums, `direct` has only its scales
    and masks tidied, and `written` is the input. Equal variants appear once, under the last of these names.
    """
    written = Variant("written", tuple(terms))
    egraph = _saturated(written.terms, bucket, limits)
    if not isinstance(egraph, EGraph):
        return [written], egraph
    fired = {firing.rule.purpose for firing in egraph.firings}

    def variant(name: str, simpler: Variant, *purposes: Purpose) -> Variant:
        if purposes[-1] not in fired:
            return simpler
        found = extract(egraph, purposes)
        if found.terms == simpler.terms or not found.rules:
            return simpler
        return Variant(name, found.terms, tuple(rule.name for rule in RULES if rule.name in found.rules))

    direct = variant("direct", written, "local")
    fused = variant("fused", direct, "local", "normalisers")
    reordered = variant("reordered", fused, "local", "normalisers", "contractions")
    only_fused, only_direct = work(fused.terms, bucket, direct.terms), work(direct.terms, bucket, fused.terms)
    fusing_wins = only_fused.reducing <= only_direct.reducing and 2 * only_fused.mapping <= only_direct.mapping
    reordering_wins = work(reordered.terms, bucket).total <= CLEAR_GAIN * work(fused.terms, bucket).total
    kept = [
        (reordered, reordering_wins and not _absorbs_infinities(fused.terms, reordered.terms)),
        (fused, True),
        (direct, not fusing_wins),
        # A leaf may hold a reduction that was rewritten elsewhere, and then both are computed.
        (written, work(direct.terms, bucket).reducing > work(written.terms, bucket).reducing),
    ]
    return list(dict.fromkeys(found for found, keep in kept if keep)), (egraph.stopped,)


def _absorbs_infinities(terms: Sequence[Expr], reordered: Sequence[Expr]) -> bool:
    """Whether a product of products is reordered under an operator, such as tanh, that can make an infinity finite.

    With an infinite operand, one order gives an infinity where the other gives NaN.
    """
    shown, pending = set(), list(terms)
    while pending:
        if (node := pending.pop()) not in shown:
            shown.add(node)
            pending += node.args if is_map(node, *PASSING) or (isinstance(node, Reduce) and node.op == "sum") else ()
    return any(
        isinstance(node, Reduce)
        and node.op == "sum"
        and is_map(node.body, "mul")
        and any(isinstance(inner, Reduce) and node.axis in inner.free for inner in walk(node.body))
        for node in set(walk(*terms)).difference(walk(*reordered), shown)
    )


def are_equal(originals: Sequence[Expr], terms: Sequence[Expr], bucket: Bucket, limits: Limits = LIMITS) -> bool:
    """Whether each term lies in the e-class of its original. False may only mean that the rules do not reach it."""
    if len(originals) != len(terms) or tuple(originals) == tuple(terms):
        return len(originals) == len(terms)
    egraph = _saturated(tuple(originals), bucket, limits)
    return isinstance(egraph, EGraph) and all(map(Membership(egraph).holds, terms, egraph.roots))


def _saturated(terms: tuple[Expr, ...], bucket: Bucket, limits: Limits) -> EGraph | tuple[str, ...]:
    """The e-graph of the terms, or the notes on why there is none."""
    depths: dict[Expr, int] = {}
    for node in walk(*terms):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    if not any(isinstance(node, Reduce) for node in depths):
        return ()  # memory bounds such a region, so cheaper arithmetic gains nothing
    if len(depths) > limits.nodes or max(depths.values()) > MAX_DEPTH:
        return (f"not rewritten: the terms have more than {limits.nodes} nodes or {MAX_DEPTH} levels",)
    graph = Graph(terms, bucket)
    if len(graph.axes) > MAX_AXES:
        return (f"not rewritten: the terms have more than {MAX_AXES} axes",)
    return saturate(graph, RULES, limits) if may_fire(graph, RULES) else ()
