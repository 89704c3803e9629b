"""Choosing one member of each e-class, and turning the choice back into expressions."""

import math
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

from nautilus.ir.expr import Axis, Expr, Load, Map, walk
from nautilus.rewrites.cost import operator_cost
from nautilus.rewrites.nodes import GUARDED, OTHER, Node
from nautilus.rewrites.patterns import OPERAND_TYPES, REDUCTIONS, Purpose
from nautilus.rewrites.saturate import EGraph, Firing

_NOTHING: frozenset[tuple[int, int]] = frozenset()


@dataclass(frozen=True)
class Extracted:
    terms: tuple[Expr, ...]
    rules: frozenset[str]


@dataclass(frozen=True)
class _Pick:
    """A term for a class. The two sets of flaws are sets, so that what is shared counts once."""

    node: Node
    args: tuple["_Pick", ...]
    free: int
    waits: frozenset[tuple[int, int]]  # a reduction, and an earlier one that its body needs
    strays: frozenset[tuple[int, int]]  # a sum and a factor that could leave it, or a mask and what covers it
    work: int
    changes: int
    shape: int  # ignores the names of axes, so that a term and its renamed copy break ties alike
    reductions: frozenset[int]  # the outermost ones
    factors: frozenset[int]
    mask: float | None  # what a mask at the top of this term fills in

    @property
    def rank(self) -> tuple[int, ...]:
        return len(self.waits), len(self.strays), self.work, self.changes, self.shape


def derivable(egraph: EGraph, purposes: Collection[Purpose]) -> dict[Node, frozenset[str]]:
    """The nodes that rules of these purposes reach, each with the rules of a shortest derivation."""
    known: dict[Node, frozenset[str]] = dict.fromkeys(egraph.written, frozenset())
    firings = [firing for firing in egraph.firings if firing.rule.purpose in purposes]
    users: dict[Node, list[Firing]] = defaultdict(list)
    for firing in firings:
        for node in firing.needs:
            users[node].append(firing)
    while firings:
        found: dict[Node, list[frozenset[str]]] = defaultdict(list)
        for firing in firings:
            if all(node in known for node in firing.needs):
                rules = frozenset({firing.rule.name}).union(*(known[node] for node in firing.needs))
                for node in firing.makes:
                    if node not in known:
                        found[node].append(rules)
        known |= {node: min(ways, key=lambda rules: (len(rules), sorted(rules))) for node, ways in found.items()}
        firings = list({id(firing): firing for node in found for firing in users[node]}.values())
    return known


def extract(egraph: EGraph, purposes: Collection[Purpose]) -> Extracted:
    """The terms whose reductions wait least for each other, then with the fewest strays, then with the least work.

    A class has one pick for all of its users, which keeps what the terms share.
    """
    allowed = derivable(egraph, purposes)
    picks = _Chooser(egraph).choose(allowed)
    built: dict[int, Expr] = {}
    rules: set[str] = set()

    def build(pick: _Pick) -> Expr:
        if id(pick) not in built:
            built[id(pick)] = egraph.graph.expr(pick.node, [build(arg) for arg in pick.args])
            if pick.node.op != "number":
                rules.update(allowed[pick.node])
            used.add(pick.node)
        return built[id(pick)]

    used: set[Node] = set()
    terms = tuple(build(picks[root]) for root in egraph.roots)
    # A rule may also show that two written terms are one, which makes no node.
    for firing in egraph.firings:
        if firing.makes[-1] in used and egraph.written.issuperset((*firing.needs, *firing.makes)):
            rules.update([firing.rule.name] if firing.needs[-1] not in used else [])
    return Extracted(terms, frozenset(rules))


class _Chooser:
    def __init__(self, egraph: EGraph) -> None:
        self._egraph, self._graph = egraph, egraph.graph
        self._sizes = [self._graph.bucket.typical(axis.size) for axis in self._graph.axes]
        self._points = cache(self._count_points)
        self._label = cache(self._label_of)

    def choose(self, nodes: Collection[Node]) -> Mapping[int, _Pick]:
        """Picks classes after all that their members use. In a cycle, a member that leads back is passed over."""
        classes = self._egraph.classes
        members: dict[int, list[Node]] = defaultdict(list)
        users: dict[int, set[int]] = defaultdict(set)
        for node in nodes:
            members[classes[node]].append(node)
            for arg in node.args:
                users[arg].add(classes[node])
        missing = {owner: {arg for node in group for arg in node.args} for owner, group in members.items()}
        ready = deque(owner for owner, args in missing.items() if not args)
        picks: dict[int, _Pick] = {}

        def best(owner: int) -> _Pick | None:
            usable = (node for node in members[owner] if all(arg in picks for arg in node.args))
            options = [self._pick(node, tuple(picks[arg] for arg in node.args)) for node in usable]
            # A class that is free of an axis may have members that mention it, and those would be out of scope.
            scope = self._egraph.free.get(owner, -1)
            return min(options, key=lambda pick: (bool(pick.free & ~scope), pick.rank), default=None)

        while len(picks) < len(members):
            if not ready:
                stuck = [(pick.rank, owner) for owner in members if owner not in picks and (pick := best(owner))]
                ready.append(min(stuck, key=lambda entry: entry[0][2:])[1])
            owner = ready.popleft()
            pick = best(owner)
            assert pick is not None
            picks[owner] = pick
            for user in users[owner]:
                missing[user].discard(owner)
                if not missing[user] and user not in picks:
                    ready.append(user)
        return picks

    def _pick(self, node: Node, args: tuple[_Pick, ...]) -> _Pick:
        egraph, op = self._egraph, node.op
        owner = egraph.classes[node]
        free = egraph.free[owner] if op == "leaf" else 0
        waits = strays = _NOTHING
        reductions: frozenset[int] = frozenset()
        for arg in args:
            free |= arg.free
            waits, strays, reductions = waits | arg.waits, strays | arg.strays, reductions | arg.reductions
        work = sum(arg.work for arg in args) + self._points(free) * self._cost(node, args)
        factors = frozenset({owner})
        if op in REDUCTIONS:
            axis = node.labels[0]
            waits |= {(owner, earlier) for earlier in reductions if not egraph.free.get(earlier, -1) & axis}
            if op == "sum":
                strays |= {(owner, factor) for factor in args[0].factors if not egraph.free.get(factor, -1) & axis}
            free, reductions = free & ~axis, frozenset({owner})
        elif op in ("mul", "div", *GUARDED) or (op == "where" and _is_number(args[2], 0)):
            factors = args[0].factors | args[1].factors
        if any(_covers(op, arg) for arg in args):
            strays |= {(owner, owner)}
        changes = sum(arg.changes for arg in args) + (node not in egraph.written)
        shape = hash((self._label(op, node.labels), *(arg.shape for arg in args)))
        return _Pick(node, args, free, waits, strays, work, changes, shape, reductions, factors, _fill(op, args))

    def _cost(self, node: Node, args: tuple[_Pick, ...]) -> int:
        if not args or (node.op == "mul" and _is_number(args[1], 1)):
            return 0
        if node.op in OTHER:
            original = self._graph.opaque[node.labels[0]]
            assert isinstance(original, Map)
            return operator_cost(original.op)
        if node.op in GUARDED:
            return sum(map(operator_cost, ("eq", "where", node.op.removesuffix("_nonzero"))))
        if node.op in REDUCTIONS:
            return operator_cost("add") + (OPERAND_TYPES[node.labels[1]] is None)  # 16-bit operands are quicker
        return operator_cost(node.op)

    def _count_points(self, free: int) -> int:
        return math.prod(size for place, size in enumerate(self._sizes) if free >> place & 1)

    def _label_of(self, op: str, labels: tuple[float, ...]) -> int:
        if op == "leaf" or op in OTHER:
            original = self._graph.opaque[int(labels[0])]
            parts = walk(original) if op == "leaf" else [original]
            return zlib.crc32(" ".join(sorted(map(_anonymous, parts))).encode())
        return zlib.crc32(f"{op}{labels[1:] if op in REDUCTIONS else labels}".encode())


def _anonymous(expr: Expr) -> str:
    if isinstance(expr, Axis):
        return str(expr.size)
    return expr.tensor.name if isinstance(expr, Load) else getattr(expr, "op", None) or str(getattr(expr, "value", ""))


def _is_number(pick: _Pick, value: float) -> bool:
    return pick.node.op == "number" and pick.node.labels[0] == value


def _fill(op: str, args: tuple[_Pick, ...]) -> float | None:
    if op == "where":
        hidden = _is_number(args[2], -math.inf)
        return -math.inf if hidden else 0.0 if _is_number(args[1], 1) and _is_number(args[2], 0) else None
    return args[0].mask if op == "mul" and args[0].mask == -math.inf else None


def _covers(op: str, operand: _Pick) -> bool:
    """Whether `op` hides a mask from the scheduler: it adds to a -inf fill, or multiplies by a weight of 0 or 1."""
    return operand.mask == (-math.inf if op in ("add", "sub") else 0.0 if op == "mul" else math.nan)
