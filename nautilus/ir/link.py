"""Joining the tile programs of stages and regions into one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_map

from nautilus.ir.algebra import Call, Definition, Program, View, fresh_name, names_in
from nautilus.ir.expr import Tensor
from nautilus.ir.slices import as_slices, is_renaming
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
    readers = Counter([*program.outputs, *(tensor for piece in pieces for tensor in _reads(piece))])
    for piece in pieces:
        if isinstance(piece, Site) and _joins_in_place(piece.program, steps, readers):
            continue
        steps += _placed(regions[piece.space], piece.program, taken) if isinstance(piece, Site) else [piece]
    return _with_steps(program, steps)


def _reads(piece: Piece) -> Sequence[Any]:
    return piece.program.inputs if isinstance(piece, Site) else piece.reads


def _joins_in_place(region: Program, steps: list[HostStep], readers: Counter[Any]) -> bool:
    """If a region only joins temporaries that lie as its slices do, has `steps` write those into its result."""
    (step, *others) = region.steps
    slices = as_slices(step) if isinstance(step, Definition) and not others else {}
    views = {view.tensor: view.base for view in steps if isinstance(view, View) and is_renaming(view)}
    homes = {tensor: views.get(tensor, tensor) for tensor in slices}
    private = (readers[tensor] == readers[home] == 1 and Allocate(home) in steps for tensor, home in homes.items())
    if not slices or not all(private) or any(placed != tensor for tensor, (placed, _) in slices.items()):
        return False
    (result,) = step.writes
    places = [steps.index(Allocate(home)) for home in homes.values()]
    for place, (tensor, home) in zip(places, homes.items(), strict=True):
        steps[place] = View(home, result, slices[tensor][1])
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
