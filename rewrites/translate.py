"""Terms, analyses and rules as an egglog program."""

from functools import cache, reduce

import torch

from nautilus.rewrites.nodes import ARITHMETIC, GUARDED, OTHER, Graph
from nautilus.rewrites.patterns import OPERAND_TYPES, REDUCTIONS, Axis, Condition, Number, Operands, Pattern, Rewrite
from nautilus.rewrites.traits import HALF_MAX, MODERATE, Trait

# The sorts of each constructor's labels, and how many operands follow them.
CONSTRUCTORS: dict[str, tuple[tuple[str, ...], int]] = {
    "leaf": (("i64",), 0),
    "number": (("f64", "i64"), 0),
    **{op: ((), arity) for op, arity in (ARITHMETIC | GUARDED).items()},
    **{op: (("i64",), arity) for op, arity in OTHER.items()},
    **dict.fromkeys(REDUCTIONS, (("i64", "i64"), 1)),
}
TABLES = [op.title() for op in CONSTRUCTORS]
_FLOAT32 = torch.finfo(torch.float32)
_TYPE = Trait.SINGLE | Trait.DOUBLE
_FITS = Trait.FITS_HALF | Trait.SIDES_FIT_HALF
_SIGNLESS = Trait.TAME | Trait.DIRECT | Trait.INDEXED


def _has(value: str, traits: Trait) -> str:
    return f"(= {traits:d} (& (traits {value}) {traits:d}))"


def _inherits(op: str, operands: str, of_all: Trait) -> str:
    """The rule that gives a new node its free axes, its type, and those of `of_all` that all its operands have."""
    query = " ".join(f"(= f{x} (free {x})) (= t{x} (traits {x}))" for x in operands)
    free, common = (reduce(f"({join} {{}} {{}})".format, (f"{f}{x}" for x in operands)) for join, f in ("|f", "&t"))
    of_any = f"(& (| t{operands[0]} t{operands[-1]}) {Trait.REDUCED:d}) (& t{operands[-1]} {_TYPE:d})"
    labels, traits = "", f"(| (& {common} {of_all:d}) (| {of_any}))"
    if op in REDUCTIONS:
        labels, free, traits = "j o", f"(& {free} (not-i64 j))", f"(| {traits} {Trait.REDUCED:d})"
    node = f"({op.title()} {labels} {' '.join(operands)})"
    return f"((= e {node}) {query}) ((set (free e) {free}) (set (traits e) {traits}))"


def _number_traits() -> list[str]:
    return [
        f"((= e (Number v t)) {test}) ((set (free e) 0) (set (traits e) (| t {traits:d})))"
        for test, traits in {
            "": Trait.DIRECT | Trait.INDEXED,
            f"(>= v {1 / MODERATE}) (<= v {MODERATE})": Trait.POSITIVE | Trait.NONNEGATIVE,
            f"(>= (abs v) {1 / MODERATE}) (<= (abs v) {MODERATE})": Trait.TAME | Trait.CAPPED | Trait.FLOORED,
            f"(<= (abs v) {HALF_MAX})": _FITS,
            "(<= (abs v) 1.0)": Trait.UNIT,
        }.items()
    ]


def _half_traits() -> list[str]:
    small, fits, sides = Trait.UNIT, Trait.FITS_HALF, Trait.SIDES_FIT_HALF
    return [
        f"((= e (Mul a b)) {_has('a', first)} {_has('b', second)}) ((set (traits e) {result:d}))"
        for first, second, result in ((small, fits, _FITS), (fits, small, _FITS), (fits, fits, sides))
    ]


def _contexts() -> list[str]:
    """`summed` passes down from each sum through its product, and `normalised` passes back up."""
    scalings = [op.title() for op in ("mul", "div", *GUARDED)]
    normaliser = f"(= 0 (& (free b) j)) (!= 0 (& (free a) j)) {_has('b', Trait.TAME | Trait.REDUCED)}"
    return [
        "((Sum j o a)) ((summed a j))",
        *(f"((summed ({op} a b) j)) ((summed a j) (summed b j))" for op in ("Mul", "Add", "Sub")),
        *(f"((summed ({op} a b) j)) ((summed a j))" for op in scalings[1:]),
        "((summed (Where p a b) j)) ((summed a j))",
        *(f"((= e ({op} a b)) (summed e j) {normaliser}) ((normalised e j))" for op in scalings),
        *(
            f"((= e {node}) (normalised a j)) ((normalised e j))"
            for node in ("(Mul a b)", "(Mul b a)", "(Where p a b)")
        ),
    ]


@cache
def prelude() -> str:
    """The sort of terms, and the analyses. Facts of the input terms come from `traits`; these serve the new nodes."""
    signed = _SIGNLESS | Trait.NONNEGATIVE
    analyses = [
        *_number_traits(),
        _inherits("add", "ab", signed | Trait.CAPPED | Trait.FLOORED),
        _inherits("sub", "ab", _SIGNLESS),
        _inherits("mul", "ab", signed | Trait.UNIT),
        *(_inherits(op, "ab", signed) for op in ("div", *GUARDED)),
        *(_inherits(op, "a", Trait.DIRECT | Trait.INDEXED) for op in ("neg", "exp", "exp2", "expm1")),
        _inherits("where", "pab", signed | Trait.UNIT | _FITS | Trait.CAPPED | Trait.FLOORED),
        *(_inherits(op, "a", Trait.TAME | Trait.NONNEGATIVE if op == "sum" else Trait(0)) for op in REDUCTIONS),
        *_half_traits(),
        *_contexts(),
    ]
    variants = (f"({op.title()} {' '.join([*labels, *['T'] * arity])})" for op, (labels, arity) in CONSTRUCTORS.items())
    return "\n".join(
        [
            f"(datatype T {' '.join(variants)})",
            "(function free (T) i64 :merge (& old new))",
            "(function traits (T) i64 :merge (| old new))",
            "(relation summed (T i64)) (relation normalised (T i64))",
            "(ruleset terms) (ruleset analyses) (ruleset rules)",
            *(f"(rule {analysis} :ruleset analyses)" for analysis in analyses),
        ]
    )


def terms(graph: Graph) -> str:
    """One rule that adds all the nodes, which is much quicker than a command for each."""
    actions = []
    for n, node in enumerate(graph.nodes):
        parts = [node.op.title(), *map(repr, node.labels), *(f"n{arg}" for arg in node.args)]
        actions.append(f"(let n{n} ({' '.join(parts)}))")
        actions.append(f"(set (free n{n}) {graph.free[n]}) (set (traits n{n}) {graph.traits[n]:d})")
    return f"(rule () ({' '.join(actions)}) :ruleset terms) (run terms 1)"


def sort_of(variable: Pattern) -> str:
    return "i64" if isinstance(variable, Axis | Operands) else "f64" if isinstance(variable, Number) else "T"


@cache
def rule(case: Rewrite, record: str) -> str:
    """The egglog rule for a case. Each match goes into the relation `record`, with the class that it was found in."""
    names: dict[Pattern, str] = {}
    query: list[str] = []

    def matched(pattern: Pattern) -> str:
        if pattern.op == "operand_type" or sort_of(pattern) == "i64":
            return _label(pattern)
        if pattern.name and not pattern.is_constant:
            return pattern.name
        if pattern not in names:
            if pattern.is_constant:
                node = f"Number {_constant(pattern)} type{len(names)}"
            else:
                node = " ".join([pattern.op.title(), *map(matched, pattern.args)])
            names[pattern] = f"part{len(names)}"
            query.append(f"(= {names[pattern]} ({node}))")
        return names[pattern]

    def made(pattern: Pattern) -> str:
        if pattern in names or (pattern.name and not pattern.is_constant):
            return matched(pattern)
        if pattern.is_constant:
            return f"(Number {_constant(pattern)} (& known {_TYPE:d}))"
        if pattern.op in ("operand_type", "bfloat16_if_both"):
            return _label(pattern)
        return f"({pattern.op.title()} {' '.join(map(made, pattern.args))})"

    root = matched(case.left)
    for condition in case.conditions:
        args = [_constant(arg) if condition.kind == "in_range" else matched(arg) for arg in condition.args]
        query.append(_condition(condition, *args))
    right = made(case.to)
    if "(& known " in right:
        query.append(f"(= known (traits {root}))")
    variables = case.variables
    return (
        f"(relation {record} (T {' '.join(map(sort_of, variables))}))"
        f"(rule ({' '.join(query)}) ((union {root} {right}) ({record} {root} {' '.join(v.name for v in variables)}))"
        " :ruleset rules)"
    )


def _label(pattern: Pattern) -> str:
    if pattern.op == "bfloat16_if_both":
        return f"(& {OPERAND_TYPES.index(torch.bfloat16)} (& {pattern.args[0].name} {pattern.args[1].name}))"
    return pattern.name or str(pattern.value)


def _constant(pattern: Pattern) -> str:
    if not pattern.args:
        return pattern.name or repr(pattern.value)
    primitive = {"mul": "*", "div": "/", "neg": "neg"}[pattern.op]
    return f"({primitive} {' '.join(map(_constant, pattern.args))})"


def _condition(condition: Condition, first: str, second: str = "") -> str:
    match condition.kind:
        case "free_of":
            return f"(= 0 (& (free {first}) {second}))"
        case "depends_on":
            return f"(!= 0 (& (free {first}) {second}))"
        case "has":
            return _has(first, condition.traits)
        case "distinct":
            return f"(!= {first} {second})"
        case "in_range":
            return f"(>= (abs {first}) {_FLOAT32.tiny}) (<= (abs {first}) {_FLOAT32.max})"
        case "if_half":
            # The left is 1 for float16 and otherwise 0.
            return f"(<= (/ {first} {OPERAND_TYPES.index(torch.float16)}) (& (traits {second}) {condition.traits:d}))"
        case "summed" | "normalised":
            return f"({condition.kind} {first} {second})"
