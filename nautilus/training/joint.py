"""The forward and the backward pass as one algebra, before it is known what is saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch.utils._pytree import tree_leaves

from nautilus.ir.algebra import Call, Definition, Input, Opaque, Output, Program, Step, View, fresh_name, names_in
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket
from nautilus.schedules.storage import live_steps, mutated_by


@dataclass(frozen=True)
class Joint:
    """`forward` makes `outputs` of `inputs`. `backward` reads `tangents` and anything before it, and makes `gradients`.

    `sinks` are the tensors whose bodies reduce an expansive term. `names` holds every name that was ever in use.
    """

    name: str
    inputs: tuple[Input, ...]
    tangents: tuple[Input, ...]
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    outputs: tuple[Output, ...]
    gradients: tuple[Output, ...]
    bucket: Bucket
    sinks: frozenset[Tensor] = frozenset()
    names: set[str] = field(default_factory=set, compare=False)

    def __post_init__(self) -> None:
        self.names.update(names_in((*self.inputs, *self.tangents), self.steps))

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.forward + self.backward

    @cached_property
    def definitions(self) -> dict[Tensor, Definition]:
        """The definitions that give the same value at any later time, and so may be moved or repeated."""
        roots, changes = dict[Tensor, Tensor](), dict[Tensor, int]()
        for place, step in enumerate(self.steps):
            if isinstance(step, View):
                roots[step.tensor] = roots.get(step.base, step.base)
            for root in (roots.get(tensor, tensor) for tensor in mutated_by(step)):
                changes[root] = len(self.steps) if root in self.inputs else place
        return {
            step.tensor: step
            for place, step in enumerate(self.steps)
            if isinstance(step, Definition)
            and all(changes.get(roots.get(tensor, tensor), -1) < place for tensor in (step.tensor, *step.reads))
        }

    @cached_property
    def of_tangents(self) -> set[Input]:
        """The tangents, and all that is computed from one."""
        found = set(self.tangents)
        for step in self.backward:
            if not found.isdisjoint(arguments_of(step)):
                found.update(results_of(step))
        return found

    @cached_property
    def materialised(self) -> set[Tensor]:
        """The tensors that must lie in memory, laid out as they are declared."""
        handed_out = {value for value in (*self.outputs, *self.gradients) if isinstance(value, Tensor)}
        return handed_out.union(*(step.reads for step in self.steps if isinstance(step, View | Call)))

    def fresh(self, hint: str) -> str:
        return fresh_name(hint, self.names)

    def mapped(self, change: Callable[[Step], Iterable[Step]], sinks: Iterable[Tensor] = ()) -> Joint:
        """With each step replaced by what `change` gives for it, in order, and without the steps that nothing needs."""
        forward, backward = ([new for step in half for new in change(step)] for half in (self.forward, self.backward))
        return self.with_steps(forward, backward, sinks)

    def with_steps(self, forward: Sequence[Step], backward: Sequence[Step], sinks: Iterable[Tensor] = ()) -> Joint:
        backward = live(backward, self.gradients)
        forward = live(forward, (*self.outputs, *self.gradients, *(t for step in backward for t in step.reads)))
        return replace(self, forward=tuple(forward), backward=tuple(backward), sinks=self.sinks.union(sinks))


def arguments_of(step: Step) -> list[Tensor | Opaque]:
    leaves = tree_leaves((step.function, step.args, step.kwargs)) if isinstance(step, Call) else step.reads
    return [leaf for leaf in leaves if isinstance(leaf, Tensor | Opaque)]


def results_of(step: Step) -> list[Tensor | Opaque]:
    return [result for result in step.results if result] if isinstance(step, Call) else list(step.writes)


def live(steps: Sequence[Step], wanted: Iterable[Output]) -> list[Step]:
    return live_steps(Program("", (), tuple(steps), tuple(wanted)))
