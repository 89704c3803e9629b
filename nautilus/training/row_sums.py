"""Sums of the backward pass that need no pass over an expansive term, because the forward pass has made that pass.

The best-known case is Σⱼ Pⱼ·(Σ_d dO_d·Vⱼ_d) = Σ_d dO_d·O_d. Nothing here knows it: it follows from exchanging two sums
and finding that the inner one is the definition of O.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

from nautilus.ir import affine
from nautilus.ir.algebra import Definition, Step
from nautilus.ir.build import Rewriter, const, fresh_axis, joined, load, reduce, substitute, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, is_const, is_map, tensors_read, walk
from nautilus.schedules.assume import under_mask
from nautilus.schedules.products import stored_value
from nautilus.training.expansive import write_out
from nautilus.training.joint import Joint
from nautilus.training.laws import relying_on
from nautilus.training.monomials import Monomial

MOST_TERMS, MOST_MATCHES_TRIED = 8, 256


@dataclass(frozen=True)
class _Known:
    """`step` defines its tensor as `outer`·Σ`running` over `axis`. `wide` holds the same, unrounded."""

    step: Definition
    wide: Tensor
    axis: Axis
    running: Monomial
    outer: Monomial

    def index_for(self, wanted: Monomial, axis: Axis) -> dict[Axis, Expr] | None:
        """Where to read the tensor so that its sum is that of `wanted` over `axis`."""
        loads = [[node for node in walk(*sum(m.lists, ())) if isinstance(node, Load)] for m in (self.running, wanted)]
        free = {a for entry in sum(wanted.lists, ()) for a in entry.free} - {axis}
        choices: dict[Axis, dict[Expr, None]] = {a: {} for a in self.step.axes if a.size != 1}
        for mine, theirs in product(*loads):
            for own, index in zip(mine.args, theirs.args, strict=True) if mine.tensor == theirs.tensor else ():
                if isinstance(own, Axis) and own in choices and index.free <= free and affine.within(index, own.size):
                    choices[own][index] = None
        options = (found or [a for a in free if a.size == own.size] for own, found in choices.items())
        for chosen in islice(product(*options), MOST_MATCHES_TRIED):
            values = dict(zip(choices, chosen, strict=True))
            if self.axis.size == axis.size and self.running.at(values | {self.axis: axis}).form == wanted.form:
                return values
        return None


class _RowSums:
    """Sees each step in order. `shortened` has the terms of the sums that it has replaced."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self._backward = {tensor for step in joint.backward for tensor in step.writes}
        self._known: dict[frozenset[Tensor], list[_Known]] = defaultdict(list)
        self.widened: list[Tensor] = []
        self.shortened: dict[Tensor, list[Monomial]] = {}

    def __call__(self, step: Step) -> list[Step]:
        if not isinstance(step, Definition) or step.tensor not in self._joint.definitions:
            return [step]
        total = step.body
        if not (isinstance(total, Reduce) and total.op == "sum" and total.dtype.is_floating_point):
            return [step]
        if step.tensor not in self._joint.sinks and not any(is_map(node, "eq") for node in walk(total)):
            return [step]
        whole = Monomial.of(total.body)
        if step.tensor in self._backward and (terms := self._summed(whole, total.axis)) is not None:
            self.shortened[step.tensor] = terms = [] if self._cancel_out(terms) else terms
            return [replace(step, body=joined("add", (t.expr(total.dtype) for t in terms), const(0, total.dtype)))]
        running, outer = whole.along(total.axis)
        wide = step.tensor
        if wide.dtype != total.dtype:
            wide = Tensor.dense(self._joint.fresh(f"{wide.name}_wide"), wide.shape, total.dtype)
        self._known[_sources(running)].append(_Known(step, wide, total.axis, running, outer))
        self.widened.append(wide)
        return [step] if wide is step.tensor else [step, replace(step, tensor=wide)]

    def _summed(self, whole: Monomial, axis: Axis) -> list[Monomial] | None:
        """The sum of `whole` as terms with no loop over `axis`."""
        if found := self._term_summed(whole, axis):
            return [found]
        terms = list(islice(whole.terms(axis), MOST_TERMS + 1))
        sums = [found for term in terms if 1 < len(terms) <= MOST_TERMS and (found := self._term_summed(term, axis))]
        if len(sums) < len(terms):
            return None
        relying_on("sum_by_terms")
        return sums

    def _term_summed(self, term: Monomial, axis: Axis) -> Monomial | None:
        running, outer = term.along(axis)
        for guard in running.guards:
            for side, place in (guard.args, guard.args[::-1]) if is_map(guard, "eq") else ():
                if side is axis and axis not in place.free and affine.within(place, axis.size):
                    return term.without(Monomial(guards=(guard,))).at({axis: place})  # only one term is not 0
        if found := self._read(running, outer, axis):
            return found[1] * Monomial(above=(found[0],))
        for inner in running.above:
            if isinstance(inner, Reduce) and inner.op == "sum" and is_map(inner.body, "mul"):
                across = fresh_axis(inner.axis.size)
                moving, fixed = Monomial.of(substitute(inner.body, {inner.axis: across})).along(axis)
                if found := self._read(running.without(Monomial(above=(inner,))) * moving, outer, axis, across):
                    relying_on("reorder")
                    return found[1] * Monomial(above=(reduce("sum", across, fixed.expr(inner.dtype) * found[0]),))
        return None

    def _read(
        self, running: Monomial, outer: Monomial, axis: Axis, across: Axis | None = None
    ) -> tuple[Expr, Monomial] | None:
        """A load and a factor, free of `across`, whose product is `outer`·Σ`running`."""
        for known in self._known.get(_sources(running), ()):
            if (values := known.index_for(running, axis)) is not None:
                theirs = known.outer.at(values)
                # What the known sum was multiplied or masked by may be 0, and so cannot be undone.
                divides = not any(Monomial(1, theirs.above, (), theirs.guards).without(outer).lists)
                if theirs.scale and divides and not any(across in factor.free for factor in theirs.below):
                    relying_on("pull_factor", "sum_under_mask")
                    rest = outer.without(Monomial(theirs.scale, theirs.above)) * Monomial(above=theirs.below)
                    if not rest.above and not rest.below:  # where its own guards fail, the known tensor is 0 already
                        rest = rest.without(Monomial(guards=theirs.guards))
                    index = (values.get(own, const(0)) for own in known.step.axes)
                    # The new sum is there to be subtracted from terms of its own size, which would magnify a rounding.
                    return widen(load(known.wide if across else known.step.tensor, index)), rest.cancelled()
        return None

    def _cancel_out(self, terms: list[Monomial]) -> bool:
        scales: dict[object, float] = defaultdict(float)
        for term in (part for whole in terms for part in self._opened(whole)):
            scales[term.cancelled().form] += term.scale
        return not any(scales.values())

    def _opened(self, term: Monomial) -> Iterator[Monomial]:
        """`term` with the shortened sums that it reads written out."""
        for factor in term.above:
            if isinstance(source := stored_value(factor), Load) and source.tensor in self.shortened:
                values = dict(zip(self._joint.definitions[source.tensor].axes, source.args, strict=True))
                for part in self.shortened[source.tensor]:
                    yield from self._opened(term.without(Monomial(above=(factor,))) * part.at(values))
                return
        yield term


def _sources(term: Monomial) -> frozenset[Tensor]:
    return frozenset(tensors_read(*sum(term.lists, ())))


def shorten_row_sums(joint: Joint) -> Joint:
    sums = _RowSums(joint)
    joint = joint.mapped(sums, sums.widened)
    return replace(joint, sinks=joint.sinks.difference(sums.shortened))


def drop_vanishing_sums(joint: Joint) -> Joint:
    """Without the gradients that are 0 by algebra, such as that of a maximum which only steadies an exponential."""
    if not any(
        isinstance(step, Definition) and any(is_map(n, "eq") for n in walk(step.body)) for step in joint.backward
    ):
        return joint
    trial = write_out(replace(joint, names=set()), for_good=False)
    trial.mapped(sums := _RowSums(trial))
    zeros = {tensor for tensor, terms in sums.shortened.items() if not terms}

    def simplified(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in zeros:
            return const(0, node.dtype)
        return (
            node.args[is_const(node.args[0], 0)]
            if is_map(node, "add") and any(is_const(a, 0) for a in node.args)
            else node
        )

    def dropped(step: Step) -> list[Step]:
        if (
            not isinstance(step, Definition)
            or step.tensor not in joint.definitions
            or zeros.isdisjoint([step.tensor, *step.reads])
        ):
            return [step]
        body = (
            const(0, step.body.dtype) if step.tensor in zeros else under_mask(Rewriter(after=simplified)(step.body), {})
        )
        if is_const(body, 0):
            zeros.add(step.tensor)
        return [replace(step, body=body)]

    return joint.mapped(dropped) if zeros else joint
