"""With no GPU to run on: the chosen schedule at small sizes, on the CPU, against eager."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from nautilus import codegen, pipeline, runtime
from nautilus.cli.judge import Truth
from nautilus.cli.problems import UserCodeFailed
from nautilus.cli.spec import Case, Spec
from nautilus.errors import InternalError, Unsupported
from nautilus.frontend import Argument, Returned, Traced
from nautilus.ir import tile_evaluate
from nautilus.ir.algebra import Definition
from nautilus.ir.expr import Tensor, walk
from nautilus.ir.link import link
from nautilus.ir.space import Choice, Decision, Plan, Setting, Site, Space, Stage
from nautilus.ir.tile import TileProgram
from nautilus.report import Compiled
from nautilus.schedules.stage import StageSearch
from nautilus.tuning.builds import label
from nautilus.tuning.proposals import Grid

LONGEST_KEPT, MOST_ELEMENTS, MOST_TERMS, MOST_BLOCKS = 256, 1 << 24, 1 << 31, 600


def rehearse(spec: Spec, case: Case, compiled: Compiled, setting: Setting) -> str:
    """Says what was checked. Raises if the result is wrong."""
    for sizes in _shrinkings(case):
        with suppress(UserCodeFailed, Unsupported):  # the spec has sizes of its own, or is still too large
            return _rehearse(spec, sizes, compiled, setting)
    return "Not checked: the spec does not run at smaller sizes, and is too large for the interpreter at its own."


def _tensors(case: Case) -> list[torch.Tensor]:
    state = case.function.state_dict() if isinstance(case.function, torch.nn.Module) else {}
    return [leaf for leaf in tree_leaves((case.args, dict(state))) if isinstance(leaf, torch.Tensor)]


def _shrinkings(case: Case) -> Iterator[Mapping[int, int]]:
    """Replacements for sizes, the boldest first. Long ones stay over two tiles, ragged, and aligned if they were."""
    shapes = [tensor.shape for tensor in _tensors(case)]
    inner = {size for shape in shapes for size in shape[-2:]}
    long = sorted(size for size in inner if size > 2 * LONGEST_KEPT)
    short = {size: LONGEST_KEPT + 16 + 32 * n + size % 16 for n, size in enumerate(long)}
    # Batches and heads keep their ratios where they have any.
    outer = {size for shape in shapes for size in shape[:-2] if size > 3} - inner
    few = {size: 2 * size // min(outer) if size % min(outer) == 0 else 3 for size in outer}
    widths = {shape[-1] for shape in shapes if shape}
    rows = {size: small for size, small in short.items() if size not in widths}
    attempts = [few | short, dict.fromkeys(outer, 2) | short, few | rows, short, rows, {}]
    yield from (sizes for n, sizes in enumerate(attempts) if sizes not in attempts[:n])


def _rehearse(spec: Spec, sizes: Mapping[int, int], compiled: Compiled, setting: Setting) -> str:
    if sum(tensor.numel() for tensor in _tensors(spec.case("meta", sizes))) > MOST_ELEMENTS:
        raise Unsupported("too large")
    case = spec.case("cpu", sizes)
    traced = spec.trace(case, named_sizes=False)
    if len(traced.programs) != 1 or _terms(traced) > MOST_TERMS:
        raise Unsupported("too large")
    program = traced.programs[0]
    pieces = pipeline.search(program, setting)
    sites, originals = ([p.space for p in each if isinstance(p, Site)] for each in (pieces, compiled.pieces))
    wanted = (
        dict(zip(sites, map(compiled.decisions.get, originals), strict=True)) if len(sites) == len(originals) else {}
    )
    decisions = {space: _likest(space, wanted.get(space), setting) for space in dict.fromkeys(sites)}
    linked = link(program, pieces, decisions)
    if sum(program.bucket.typical(kernel.blocks) for kernel in linked.kernels) > MOST_BLOCKS * len(sites):
        raise Unsupported("too large")
    where, run = _runner(linked)
    with torch.no_grad(), torch.random.fork_rng([]):
        state = torch.get_rng_state()
        truth = Truth.of(case)
        torch.set_rng_state(state)
        outputs = run(*(_passed(a, formal) for a, formal in zip(traced.arguments[0], program.inputs, strict=True)))

    def result(leaf: object) -> object:
        return outputs[leaf.position] if isinstance(leaf, Returned) else getattr(leaf, "value", leaf)

    shapes = ", ".join(str(list(leaf.shape)) for leaf in tree_leaves(case.args) if isinstance(leaf, torch.Tensor))
    if complaint := truth.complaint(tree_map(result, traced.result), case.args):
        raise InternalError(f"at sizes {shapes} the schedule is wrong: {complaint}. This is a bug in Nautilus.")
    others = [
        " | ".join(map(label, decision.choices))
        for space, decision in decisions.items()
        if _named(decision) != _named(wanted.get(space))
    ]
    what = f"the nearest schedule that exists at small sizes ({'; '.join(others)})" if others else "the same schedule"
    return f"Checked {what} against eager in {where}, at sizes {shapes}."


def _passed(argument: Argument, formal: object) -> object:
    by_value = isinstance(formal, Tensor) and not isinstance(argument.value, torch.Tensor)
    return torch.tensor(argument.value, dtype=torch.float64) if by_value else argument.value


def _terms(traced: Traced) -> int:
    nodes = walk(*(step.body for step in traced.programs[0].steps if isinstance(step, Definition)))
    return max((math.prod(int(axis.size) for axis in node.free) for node in nodes), default=0)


def _named(decision: Decision | None) -> object:
    return decision and (decision.plan.name, list(map(label, decision.choices)))


def _likest(space: Space, wanted: Decision | None, setting: Setting) -> Decision:
    plan = next((plan for plan in space.plans if wanted and plan.name == wanted.plan.name), space.plans[0])
    if wanted is None or len(plan.stages) != len(wanted.choices):
        return Decision(plan, tuple(stage.choices[0] for stage in plan.stages))
    # At small sizes the cost model prunes the families that win at large ones.
    stages = tuple(StageSearch(stage.program, setting, math.inf).stage for stage in plan.stages)
    return Decision(Plan(plan.name, stages, plan.rewrites), tuple(map(_likest_choice, stages, wanted.choices)))


def _likest_choice(stage: Stage, wanted: Choice) -> Choice:
    grid = Grid(stage.choices)
    if wanted.family not in grid.families:
        return stage.choices[0]
    nearest = grid.choices[grid.nearest(wanted.family, grid.place(wanted.family, wanted.knobs), ()) or ""]
    # A tile may overhang its axis by any amount, but a short loop cannot be split as often as a long one.
    return wanted if nearest.knobs.keys() == wanted.knobs.keys() and "split" not in wanted.knobs else nearest


def _runner(program: TileProgram) -> tuple[str, Callable[..., Any]]:
    if all(kernel.backend == "triton" for kernel in program.kernels):
        loaded = runtime.load(codegen.module_source(program, interpret=True), program.name, interpret=True)
        return "Triton's interpreter", loaded
    return "the tile evaluator (CUDA has no interpreter)", lambda *args: tile_evaluate.run(program, args)
