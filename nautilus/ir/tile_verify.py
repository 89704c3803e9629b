"""Proofs that a kernel stays within its tensors, and writes each element of each output exactly once.

The second has three parts: each write lands on an element, no two land on the same, and there are as many writes as
elements. Integers are unbounded here: that they fit the types of the generated code is the generator's concern.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, Literal

import sympy
import torch
import z3

from nautilus.ir import affine, smt
from nautilus.ir.build import FALSE, TRUE, apply, cast, conjuncts, const, joined, reduce, substitute
from nautilus.ir.evaluate import Evaluator, Memory
from nautilus.ir.expr import Axis, Expr, Fetch, Load, Map, Tensor, walk
from nautilus.ir.ops import BITWISE, OPERATORS, holds_exactly
from nautilus.ir.sizes import Size, at_most
from nautilus.ir.tile import Kernel, Store, statements
from nautilus.ir.tile_accesses import Access, accesses, with_sizes

MOST_POINTS = 1 << 24  # that are evaluated to count the writes, or to find a missing one


@dataclass(frozen=True)
class Finding:
    """`refuted` is a fault of the kernel. `unproved` means that time ran out, or that a value is not followed."""

    verdict: Literal["refuted", "unproved"]
    message: str


def verify_kernel(kernel: Kernel, sizes: Mapping[sympy.Symbol, int] | None = None, seconds: float = 2) -> list[Finding]:
    """What is wrong or unproved; nothing if all is proved, for any loaded integers.

    Symbols that `sizes` leaves out stand for all sizes, which is nonlinear arithmetic and often stays unproved.
    """
    found = accesses(kernel, sizes or {})
    prover = _Prover(time.monotonic() + seconds)
    stores = (s for s in statements(kernel.body) if isinstance(s, Store) and not s.scatter)
    outputs = dict.fromkeys(with_sizes(store.tensor, sizes or {}) for store in stores)
    with smt.LOCK:
        findings = [finding for access in dict.fromkeys(found) for finding in prover.within(access)]
        for output in outputs:
            writes = [a for a in found if a.tensor == output and a.store and not a.store.scatter]
            findings += prover.once_each(output, writes)
    return [Finding(f.verdict, f"{kernel.name}: {f.message}") for f in dict.fromkeys(findings)]


class _Prover:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def within(self, access: Access) -> Iterator[Finding]:
        name, span = access.tensor.name, access.tensor.span
        outside = access.live & ~((access.offset >= 0) & (access.offset < span))
        fault = f"block {{}} {'writes' if access.store else 'reads'} offset {{}}, outside the {span} elements of {name}"
        return self._never(outside, f"{name} is accessed in bounds", fault, access.axes[0], access.offset)

    def once_each(self, output: Tensor, writes: Sequence[Access]) -> list[Finding]:
        findings = [finding for write in writes for finding in self._on_elements(write)]
        for first, second in combinations_with_replacement(writes, 2):
            findings += self._apart(first, second)
        if findings:
            return findings
        if any(isinstance(node, Load | Fetch) for write in writes for node in walk(write.live, write.offset)):
            return [Finding("unproved", f"which elements of {output.name} are written depends on data")]
        written = _count(writes)
        if written == output.numel:
            return []
        if written is not None and (place := _first_unwritten(output, writes)):
            return [Finding("refuted", f"no block writes {output.name}{place}")]
        return self._unwritten(output, writes, written)

    def _on_elements(self, write: Access) -> Iterator[Finding]:
        tensor = write.tensor
        claim = f"only elements of {tensor.name} are written"
        if tensor.span == tensor.numel:
            return iter(())
        if not all(isinstance(size, int) and size > 0 for size in (*tensor.shape, *tensor.strides)):
            return iter([Finding("unproved", f"that {claim}: its layout is not known")])
        rest, on_element = write.offset, const(True, torch.bool)
        for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True), reverse=True):
            if size > 1:
                on_element, rest = on_element & (rest // stride < size), rest % stride
        astray = write.live & ~(on_element & apply("eq", rest, 0))
        fault = f"block {{}} writes offset {{}}, which is between the elements of {tensor.name}"
        return self._never(astray, claim, fault, write.axes[0], write.offset)

    def _apart(self, first: Access, second: Access) -> Iterator[Finding]:
        other, name = second.twin(), first.tensor.name
        digits = _digits(first.offset, second.offset)
        same = (
            apply("eq", ours, substitute(theirs, dict(zip(second.axes, other.axes, strict=True))))
            for ours, theirs in digits
        )
        clash = joined("and", [first.live, other.live, *same], TRUE)
        if first is second:
            clash &= joined("or", (apply("ne", *pair) for pair in zip(first.axes, other.axes, strict=True)), FALSE)
        fault = f"block {{}} and block {{}} both write offset {{}} of {name}"
        return self._never(
            clash, f"no element of {name} is written twice", fault, first.axes[0], other.axes[0], first.offset
        )

    def _unwritten(self, output: Tensor, writes: Sequence[Access], written: int | None) -> list[Finding]:
        """Look for an element that no write reaches, which is much harder than counting."""
        encode = smt.Encoder()
        index = [Axis(f"index{dim}", size) for dim, size in enumerate(output.shape)]
        element = encode(sum((i * stride for i, stride in zip(index, output.strides, strict=True)), const(0)))
        misses = []
        for write in writes:
            inner = smt.Encoder()
            point = [inner(axis) for axis in write.axes]
            hit = z3.And(inner(write.live), inner(write.offset) == element)
            misses.append(z3.ForAll(point, z3.Not(z3.And(*inner.facts, hit))))
            for symbol in {s for node in walk(write.live, write.offset, *write.axes) for s in _symbols(node)}:
                encode.size(symbol)
        at = [encode(i) for i in index]
        verdict, model = self._check(z3.Then("purify-arith", "qsat").solver(), *encode.facts, *misses)
        if verdict == z3.sat and all(_is_exact(node) for write in writes for node in walk(write.live, write.offset)):
            place = ", ".join(str(model.eval(i, model_completion=True)) for i in at)
            return [Finding("refuted", f"no block writes {output.name}[{place}]{_sizes_in(model)}")]
        if written is not None and at_most(written + 1, output.numel):
            return [Finding("refuted", f"only {written} of the {output.numel} elements of {output.name} are written")]
        return [] if verdict == z3.unsat else [Finding("unproved", f"that all of {output.name} is written")]

    def _never(self, condition: Expr, claim: str, fault: str, *shown: Expr) -> Iterator[Finding]:
        """Nothing if `condition` cannot hold. Otherwise `fault`, filled in with `shown` at a point where it does."""
        if condition is FALSE:
            return
        encode = smt.Encoder()
        nodes = list(walk(condition, *shown, enter=lambda node: isinstance(node, Map) and _is_exact(node)))
        for node in nodes:
            if isinstance(node, Fetch) or not _is_exact(node):
                encode.terms[node] = unknown = z3.FreshConst(smt.sort_of(node.dtype))
                if node.dtype != torch.bool and (limits := affine.bounds(node)):
                    encode.facts += [encode.size(limits[0]) <= unknown, unknown <= encode.size(limits[1])]
                if isinstance(node, Fetch):
                    encode.facts.append(z3.Or(encode(node.mask), unknown == encode(const(0, node.dtype))))
        terms = [encode(part) for part in (condition, *shown)]
        verdict, model = self._check(z3.SimpleSolver(), *encode.facts, terms[0])
        if verdict == z3.sat:
            message = fault.format(*(model.eval(term, model_completion=True) for term in terms[1:])) + _sizes_in(model)
            exact = all(map(_is_exact, nodes))
            yield Finding("refuted", message) if exact else Finding("unproved", f"that {claim}: perhaps {message}")
        elif verdict != z3.unsat:
            yield Finding("unproved", f"that {claim}: z3 gave up")

    def _check(self, solver: Any, *facts: Any) -> tuple[Any, Any]:
        left_ms = int(1000 * (self._deadline - time.monotonic()))
        if left_ms <= 0:
            return z3.unknown, None
        solver.set(timeout=left_ms)
        solver.add(*facts)
        verdict = solver.check()
        return verdict, solver.model() if verdict == z3.sat else None


def _digits(first: Expr, second: Expr) -> list[tuple[Expr, Expr]]:
    """Pairs that are all equal exactly when two offsets are, and that z3 finds far easier.

    If both are g·x + r with one formula, where r varies by less than g, then x and r must each agree.
    """
    terms = affine.linear(first).terms
    if first is not second or not all(isinstance(step, int) for step in terms.values()):
        return [(first, second)]
    atoms = sorted(terms, key=lambda atom: (abs(terms[atom]), atom.order))
    digits, pending = [], dict[Expr, Size]()
    for place, atom in enumerate(atoms, 1):
        pending[atom] = terms[atom]
        unit = math.gcd(*pending.values())
        digit = affine.Linear({part: step // unit for part, step in pending.items()}).expr()
        limits = affine.bounds(affine.Linear({part: terms[part] for part in atoms[:place]}).expr())
        above = math.gcd(*(terms[part] for part in atoms[place:]))
        if place == len(atoms) or (limits and at_most(limits[1] - limits[0] + 1, above)):
            digits.append((digit, digit))
            pending = {}
    return digits


def _is_exact(node: Expr) -> bool:
    """Whether z3's meaning of the node is its true one, so that a counterexample is real."""
    if not isinstance(node, Map):
        return not isinstance(node, Load)
    if node.op == "cast":
        return holds_exactly(node.dtype, node.args[0].dtype)
    if node.dtype == torch.bool or node.op in ("where", "max", "min"):
        return OPERATORS[node.op].z3 is not None
    return node.dtype == torch.int64 and node.op not in BITWISE and OPERATORS[node.op].z3 is not None


def _symbols(node: Expr) -> set[sympy.Symbol]:
    return set(getattr(getattr(node, "size", getattr(node, "value", 0)), "free_symbols", ()))


def _sizes_in(model: Any) -> str:
    sizes = sorted(f"{name} = {model[name]}" for name in model.decls() if name.arity() == 0 and "!" not in name.name())
    return f" when {', '.join(sizes)}" if sizes else ""


def _first_unwritten(output: Tensor, writes: Sequence[Access]) -> list[int] | None:
    """The index of an element that no write reaches, if there are few enough to try them all."""
    points = sum(math.prod(axis.size for axis in write.axes) for write in writes)
    if not isinstance(output.span, int) or max(points, output.span) > MOST_POINTS:
        return None
    evaluator = Evaluator(Memory((), ()), wide=False)
    missed = torch.ones(output.span, dtype=torch.bool, device="cpu")
    for write in writes:
        offset, live = (evaluator.over(part, evaluator.whole(write.axes)) for part in (write.offset, write.live))
        missed[offset[live & (offset >= 0) & (offset < output.span)]] = False
    places = missed.as_strided(output.shape, output.strides).nonzero()
    return places[0].tolist() if len(places) else None


def _count(writes: Sequence[Access]) -> int | None:
    """How many writes happen, if the sizes are known and that is cheap to find."""
    if any(_symbols(node) for write in writes for node in walk(write.live, *write.axes)):
        return None
    total = const(0)
    for write in writes:
        block, *others = write.axes
        # Conditions that share no lane or counter are counted apart, for each block.
        groups: dict[frozenset[Axis], Expr] = {frozenset({axis}): TRUE for axis in others}
        for condition in conjuncts(write.live):
            linked = [axes for axes in groups if axes & condition.free or not axes]
            groups[frozenset().union(*linked)] = joined("and", [condition, *map(groups.pop, linked)], TRUE)
        if any(math.prod(axis.size for axis in condition.free) > MOST_POINTS for condition in groups.values()):
            return None
        each_block = const(1)
        for axes, condition in groups.items():
            points = cast(condition, torch.int64)
            for axis in axes:
                points = reduce("sum", axis, points)
            each_block *= points
        total += reduce("sum", block, each_block)
    return int(Evaluator(Memory((), ()), wide=False).over(total, {}))
