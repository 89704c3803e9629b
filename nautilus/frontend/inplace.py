"""From functional updates back to updates in place, so that writing to a cache does not copy it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch.utils._pytree import tree_map

from nautilus.frontend.values import Value, index_of
from nautilus.ir.algebra import Call, Definition, Program, Step, Update, View, axes_of
from nautilus.ir.build import TRUE, Rewriter
from nautilus.ir.expr import Expr, Load, Tensor, tensors_read


def without_dead_steps(program: Program) -> Program:
    live = {value for value in (*program.inputs, *program.outputs) if isinstance(value, Tensor)}
    kept: list[Step] = []
    for step in reversed(program.steps):
        if isinstance(step, Call) or step.tensor in live:
            live.update(step.reads)
            kept.append(step)
    return replace(program, steps=tuple(reversed(kept)))


def in_place(program: Program, shared: set[Tensor], outputs_may_alias: bool) -> Program:
    """Drop each copy that is made only to be updated, if nothing needs the original any more.

    The memory of the `shared` tensors goes by other names that no step shows, so they are left alone.
    """
    steps = program.steps
    homes = {step.tensor: step.base for step in steps if isinstance(step, View)}
    outputs = {homes.get(value, value) for value in program.outputs if isinstance(value, Tensor)}
    written_back = {source: step.tensor for step in steps if (source := _copied(step)) and isinstance(step, Update)}
    last_read = {homes.get(tensor, tensor): at for at, step in enumerate(steps) for tensor in _values_read(step)}
    successors = {
        original: steps[at].writes[0]
        for at, original in _patched_copies(steps)
        # The update that follows the copy reads all that it needs before it writes.
        if last_read[original] <= at + 1 and original not in outputs and original not in shared
    }
    renames: dict[Tensor, Tensor] = {}
    for first in successors.keys() - successors.values():
        chain = [first]
        while chain[-1] in successors:
            chain.append(successors[chain[-1]])
        # An input may change early only if it is bound to end up with that value.
        escapes = chain[-1] in shared or (chain[-1] in outputs and not outputs_may_alias)
        if first in program.inputs and (written_back.get(chain[-1]) != first or escapes):
            chain.pop(0)
        renames.update(dict.fromkeys(chain[1:], chain[0]))
    return renamed(program, renames) if renames else program


def _copied(step: Step) -> Tensor | None:
    """The tensor, laid out alike, that `step` copies whole."""
    if not isinstance(step, Definition | Update) or len(sources := tensors_read(step.body)) != 1:
        return None
    source, index = sources[0], index_of(axes_of(step.tensor.shape))
    whole = isinstance(step, Definition) or (step.index == index and step.mask is TRUE)
    alike = replace(source, name=step.tensor.name) == step.tensor and step.axes == axes_of(source.shape)
    return source if whole and alike and step.body is Value.of(source).at(index) else None


def _patched_copies(steps: tuple[Step, ...]) -> Iterator[tuple[int, Tensor]]:
    for at, (step, following) in enumerate(pairwise(steps)):
        patched = isinstance(step, Definition) and isinstance(following, Update) and following.tensor == step.tensor
        if patched and (original := _copied(step)):
            yield at, original


def _values_read(step: Step) -> Iterable[Tensor]:
    return tensors_read(step.body, step.mask, *step.index) if isinstance(step, Update) else step.reads


def renamed(program: Program, renames: dict[Tensor, Tensor]) -> Program:
    def leaf(value: Any) -> Any:
        if isinstance(value, Expr):
            return loads(value)
        return renames.get(value, value) if isinstance(value, Tensor) else value

    loads = Rewriter(after=lambda e: Load(leaf(e.tensor), e.args) if isinstance(e, Load) else e)
    steps = [replace(step, **tree_map(leaf, vars(step))) for step in program.steps]
    needed = tuple(step for step in steps if [_copied(step)] != step.writes)
    return replace(program, steps=needed, outputs=tree_map(leaf, program.outputs))
