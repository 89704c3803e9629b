"""Equality saturation within limits, and the e-graph that it leaves as plain data."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nautilus.errors import InternalError
from nautilus.ir.ops import OPERATORS
from nautilus.rewrites import translate
from nautilus.rewrites.nodes import Graph, Node
from nautilus.rewrites.patterns import REDUCTIONS, Pattern, Rewrite, Rule
from nautilus.rewrites.proofs import refute
from nautilus.rewrites.traits import Trait

ANALYSIS_STEPS = 64  # facts spread one level a step, and a missing fact only keeps a rule from firing


@dataclass(frozen=True)
class Limits:
    """All but `seconds` give the same result in every process. That is a guard which should never be reached."""

    nodes: int = 2000
    matches: int = 5000
    steps: int = 24
    seconds: float = 1.5


@dataclass(frozen=True)
class Firing:
    """One match of a rule: the nodes that it needed, and those that it made. The last of each is the root."""

    rule: Rule
    needs: tuple[Node, ...]
    makes: tuple[Node, ...]


@dataclass(frozen=True)
class EGraph:
    graph: Graph
    classes: Mapping[Node, int]
    free: Mapping[int, int]  # the axes on which each class may depend, as bits
    written: frozenset[Node]  # the nodes of the input terms
    roots: tuple[int, ...]
    firings: tuple[Firing, ...]
    stopped: str


def saturate(graph: Graph, rules: Sequence[Rule], limits: Limits) -> EGraph:
    """Apply the rules until nothing changes or a limit is reached. Raises unless z3 proves every case that fired."""
    cases = {f"fired{n}": pair for n, pair in enumerate(_possible(graph, rules))}
    program = [translate.prelude(), *(translate.rule(case, name) for name, (_, case) in cases.items())]
    program.append(translate.terms(graph))
    engine = _Engine(program)
    deadline = time.monotonic() + limits.seconds
    steps, limit = 0, None
    while not limit and engine.step():
        nodes, matches = engine.rows(translate.TABLES), engine.rows(cases)
        if nodes > limits.nodes or matches > limits.matches:
            limit = f"{limits.nodes} nodes" if nodes > limits.nodes else f"{limits.matches} matches"
            # One step can multiply the size, and all that follows pays for it. Going back is cheaper.
            engine = _Engine(program)
            for _ in range(steps):
                engine.step()
            break
        steps += 1
        if steps >= limits.steps or time.monotonic() > deadline:
            limit = f"{limits.steps} steps" if steps >= limits.steps else f"{limits.seconds} s"
    reason = f"stopped at the limit of {limit}" if limit else "saturated"
    stopped = f"rewriting {reason}, with {engine.rows(translate.TABLES)} nodes after {steps} steps"
    return _Reader(engine.egraph).egraph(graph, cases, stopped)


class _Engine:
    """egglog, with the analyses kept up to date."""

    def __init__(self, program: Sequence[str]) -> None:
        from egglog import bindings  # this takes a tenth of a second, and many programs never need it

        self.egraph = bindings.EGraph()
        self._run(*program)

    def _run(self, *commands: str) -> list[Any]:
        text = "\n".join([*commands, f"(run analyses {ANALYSIS_STEPS}) (print-size)"])
        outputs: list[Any] = self.egraph.run_program(*self.egraph.parse_program(text))
        self._sizes: dict[str, int] = dict(outputs[-1].sizes)
        return outputs

    def step(self) -> bool:
        """Apply every match of every rule once, and say whether that changed anything."""
        return bool(self._run("(run rules 1)")[0].report.updated)

    def rows(self, tables: Iterable[str]) -> int:
        return sum(self._sizes[table] for table in tables)


def _possible(graph: Graph, rules: Sequence[Rule]) -> list[tuple[Rule, Rewrite]]:
    """The cases whose operators are all in the terms, or could come to be. Each costs time to load and to run."""

    def operators(pattern: Pattern) -> set[str]:
        return {part.op for part in pattern.parts() if part.op in translate.CONSTRUCTORS and not part.is_constant}

    cases = [(rule, case, operators(case.left)) for rule in rules for case in rule.cases]
    present = {node.op for node in graph.nodes}
    while True:
        found = [(rule, case) for rule, case, needed in cases if needed <= present]
        reachable = present.union(*(operators(case.to) for _, case in found))
        if reachable == present:
            return found
        present = reachable


class _Reader:
    """Copies egglog's tables into Python."""

    def __init__(self, engine: Any) -> None:
        self._tables = engine.freeze().functions
        numbers: dict[Any, int] = {}
        self._read = {
            "T": lambda value: numbers.setdefault(value, len(numbers)),
            "i64": engine.value_to_i64,
            "f64": engine.value_to_f64,
        }
        self._classes: dict[Node, int] = {
            Node(op, row[: len(labels)], row[len(labels) : -1]): row[-1]
            for op, (labels, arity) in translate.CONSTRUCTORS.items()
            for row in self._rows(op.title(), [*labels, *["T"] * (arity + 1)])
        }
        self._traits = dict(self._rows("traits", ["T", "i64"]))

    def _rows(self, table: str, sorts: list[str]) -> Iterator[tuple[Any, ...]]:
        readers = [self._read[sort] for sort in sorts]
        for row in self._tables[table].rows:
            yield tuple(read(value) for read, value in zip(readers, (*row.inputs, row.output), strict=False))

    def egraph(self, graph: Graph, cases: Mapping[str, tuple[Rule, Rewrite]], stopped: str) -> EGraph:
        written: list[Node] = []
        for node in graph.nodes:
            written.append(node._replace(args=tuple(self._classes[written[arg]] for arg in node.args)))
        firings = tuple(firing for name, pair in cases.items() for firing in self._firings(name, *pair))
        roots = tuple(self._classes[written[root]] for root in graph.roots)
        free = dict(self._rows("free", ["T", "i64"]))
        return EGraph(graph, self._classes, free, frozenset(written), roots, firings, stopped)

    def _firings(self, record: str, rule: Rule, case: Rewrite) -> Iterator[Firing]:
        variables = case.variables
        rows = list(self._rows(record, ["T", *map(translate.sort_of, variables)]))
        if rows and (failure := refute(case)):
            raise InternalError(f"the rule {rule.name} is not proved: {failure}")
        for root, *values in rows:
            bound = {variable.name: value for variable, value in zip(variables, values, strict=True)}
            # An argmax has no floating type of its own, and takes that of its body.
            typed = bound["x"] if case.left.op in ("argmax", "argmin") else root
            dtype = int(self._traits[typed] & (Trait.SINGLE | Trait.DOUBLE))
            needs: list[Node] = []
            makes: list[Node] = []
            self._find(case.left, bound, dtype, needs)
            self._find(case.to, bound, dtype, makes)
            yield Firing(rule, tuple(needs), tuple(makes))

    def _find(self, pattern: Pattern, bound: Mapping[str, Any], dtype: int, found: list[Node]) -> int:
        """The class of `pattern` in one match. Its nodes are added to `found`."""
        if pattern.is_constant:
            node = Node("number", (_number(pattern, bound), dtype), ())
        elif pattern.name:
            return int(bound[pattern.name])
        elif pattern.op in REDUCTIONS:
            axis, operands, body = pattern.args
            labels = bound[axis.name], _operand_type(operands, bound)
            node = Node(pattern.op, labels, (self._find(body, bound, dtype, found),))
        else:
            node = Node(pattern.op, (), tuple(self._find(arg, bound, dtype, found) for arg in pattern.args))
        found.append(node)
        return self._classes[node]


def _number(pattern: Pattern, bound: Mapping[str, Any]) -> float:
    if not pattern.args:
        return float(bound[pattern.name]) if pattern.name else pattern.value
    arithmetic = OPERATORS[pattern.op].sympy  # Python's own operators
    assert arithmetic is not None
    return float(arithmetic(*(_number(arg, bound) for arg in pattern.args)))


def _operand_type(pattern: Pattern, bound: Mapping[str, Any]) -> int:
    if pattern.args:
        return int(all(bound[arg.name] == 1 for arg in pattern.args))
    return int(bound[pattern.name] if pattern.name else pattern.value)
