"""Joining the tile programs of stages and regions into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_map

from nautilus.ir.algebra import Call, Program, View, fresh_name, names_in
from nautilus.ir.expr import Tensor
from nautilus.ir.slices import Slice, private_joins
from nautilus.ir.space import Decision, Piece, Site, Space
from nautilus.ir.tile import Allocate, HostStep, Launch, TileProgram


def lower_region(space: Space, decision: Decision) -> TileProgram:
    """The stages of a plan in order, with the signature of `space.program`."""
    parts = [stage.lower(choice) for stage, choice in zip(decision.plan.stages, decision.choices, strict=True)]
    taken = {value.name for part in parts for value in (*part.inputs, *part.outputs) if isinstance(value, Tensor)}
    return _with_steps(space.program, [step for part in parts for step in _placed(part, part, taken)])


def link(program: Program, pieces: Sequence[Piece], decisions: Mapping[Space, Decision]) -> TileProgram:
    """The whole of `program`. Sites of one space launch the same kernels."""
    regions = {space: lower_region(space, decision) for space, decision in decisions.items()}
    taken = names_in(program.inputs, program.steps)
    steps: list[HostStep] = []
    parts = [piece.program if isinstance(piece, Site) else piece for piece in pieces]
    joins = dict(private_joins(parts, program))
    for piece in pieces:
        if not isinstance(piece, Site):
            steps.append(piece)
        elif not any(out in joins and _joins_in_place(out, joins[out], steps) for out in piece.program.steps[0].writes):
            steps += _placed(regions[piece.space], piece.program, taken)
    return _with_steps(program, steps)


def _joins_in_place(result: Tensor, slices: Sequence[Slice], steps: list[HostStep]) -> bool:
    """If the temporaries lie as their slices do, has `steps` write them into the result."""
    if not all(own.placed == own.tensor and Allocate(own.home) in steps for own in slices):
        return False
    places = [steps.index(Allocate(own.home)) for own in slices]
    for place, own in zip(places, slices, strict=True):
        steps[place] = View(own.home, result, own.offset)
    steps.insert(min(places), Allocate(result))
    return True


def _with_steps(signature: Program, steps: list[HostStep]) -> TileProgram:
    return TileProgram(signature.name, signature.inputs, tuple(steps), signature.outputs, signature.bucket)


def _placed(part: TileProgram, site: Program | TileProgram, taken: set[str]) -> list[HostStep]:
    """The steps of `part` under the names of `site`, with names that are not yet `taken` for its temporaries."""
    names: dict[Any, Any] = dict(zip((*part.inputs, *part.outputs), (*site.inputs, *site.outputs), strict=True))
    for tensor in (tensor for step in part.steps for tensor in step.writes if tensor not in names):
        names[tensor] = replace(tensor, name=fresh_name(tensor.name, taken))

    def rename(leaf: Any) -> Any:
        return names.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

    def renamed(step: HostStep) -> HostStep:
        if isinstance(step, Launch):
            return replace(step, tensors=tree_map(rename, step.tensors))
        if isinstance(step, Allocate):
            return Allocate(rename(step.tensor))
        if isinstance(step, View):
            return View(rename(step.tensor), rename(step.base), step.offset)
        args, kwargs, results = tree_map(rename, (step.args, step.kwargs, step.results))
        return Call(step.function, args, kwargs, results, step.reason, step.origin)

    return [renamed(step) for step in part.steps]
