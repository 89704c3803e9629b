"""With no GPU to run on: the chosen schedule at small sizes, on the CPU, against eager."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from nautilus import codegen, pipeline, runtime
from nautilus.cli.gradients import Gradients
from nautilus.cli.judge import Truth
from nautilus.cli.problems import UserCodeFailed
from nautilus.cli.spec import Case, Spec, users_code
from nautilus.errors import InternalError, Unsupported
from nautilus.frontend import Argument, Returned, Traced
from nautilus.ir import tile_evaluate
from nautilus.ir.algebra import Definition, Program
from nautilus.ir.expr import Tensor, walk
from nautilus.ir.link import link
from nautilus.ir.space import Choice, Decision, Plan, Setting, Site, Space, Stage
from nautilus.ir.tile import TileProgram
from nautilus.report import Compiled
from nautilus.schedules.stage import StageSearch
from nautilus.tuning.builds import label
from nautilus.tuning.proposals import Grid
from nautilus.tuning.tensors import Poisoned

LONGEST_KEPT, MOST_ELEMENTS, MOST_TERMS, MOST_BLOCKS = 256, 1 << 24, 1 << 31, 2500


def rehearse(spec: Spec, case: Case, parts: Sequence[Compiled], setting: Setting) -> str:
    """Says what was checked. Raises if the result is wrong."""
    for sizes in _shrinkings(case):
        try:
            return _rehearse(spec, sizes, parts, setting)
        except Unsupported:  # it is still too large
            continue
        except UserCodeFailed as failure:
            if _is_a_mistake(failure.__cause__, bool(sizes)):
                raise
    return "Not checked: the spec does not run on the CPU at any size that the interpreter can take."


def _is_a_mistake(error: BaseException | None, shrunk: bool) -> bool:
    """Meta tensors let wrong types and indices through. Other errors may come of the smaller sizes, or of the CPU."""
    types = re.search(r"same dtype|expected scalar type", str(error))
    return bool(types) or (isinstance(error, IndexError) and not shrunk)


def _tensors(case: Case) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves((case.args, case.state)) if isinstance(leaf, torch.Tensor)]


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


def _rehearse(spec: Spec, sizes: Mapping[int, int], parts: Sequence[Compiled], setting: Setting) -> str:
    if sum(tensor.numel() for tensor in _tensors(spec.case("meta", sizes))) > MOST_ELEMENTS:
        raise Unsupported("too large")
    case = spec.case("cpu", sizes)
    traced = spec.trace(case, named_sizes=False)
    programs = [*traced.programs, *traced.backward]
    if len(programs) != len(parts) or max(map(_terms, programs)) > MOST_TERMS:
        raise Unsupported("too large")
    small = [_scheduled_like(program, part, setting) for program, part in zip(programs, parts, strict=True)]
    places, functions = zip(*(_runner(linked) for linked, _ in small), strict=True)
    with torch.no_grad(), torch.random.fork_rng([]):
        state = torch.get_rng_state()
        with users_code(spec.path):
            truth = Truth.of(case)
        torch.set_rng_state(state)
        with Poisoned():
            result = _result(case, traced, functions)
        complaint = truth.complaint(result, case.args)
    shapes = ", ".join(str(list(leaf.shape)) for leaf in tree_leaves(case.args) if isinstance(leaf, torch.Tensor))
    if complaint:
        raise InternalError(f"at sizes {shapes} the schedule is wrong: {complaint}. This is a bug in Nautilus.")
    what = "the same schedule" if all(same for _, same in small) else "the nearest schedule that exists at small sizes"
    return f"Checked {what} against eager in {' and '.join(dict.fromkeys(places))}, at sizes {shapes}."


def _scheduled_like(program: Program, original: Compiled, setting: Setting) -> tuple[TileProgram, bool]:
    """The program with the original's decisions as far as they carry over, and whether all did."""
    pieces = pipeline.search(program, setting)
    sites, originals = ([p.space for p in each if isinstance(p, Site)] for each in (pieces, original.pieces))
    wanted = (
        dict(zip(sites, map(original.decisions.get, originals), strict=True)) if len(sites) == len(originals) else {}
    )
    decisions = {space: _likest(space, wanted.get(space), setting) for space in dict.fromkeys(sites)}
    linked = link(program, pieces, decisions)
    if sum(program.bucket.typical(kernel.blocks) for kernel in linked.kernels) > MOST_BLOCKS * len(sites):
        raise Unsupported("too large")
    return linked, all(_named(decision) == _named(wanted.get(space)) for space, decision in decisions.items())


def _result(case: Case, traced: Traced, functions: Sequence[Callable[..., Any]]) -> Any:
    """What `case.run` gives, from our forward and backward functions."""
    arguments = traced.arguments[0]
    inputs = list(map(_passed, arguments, traced.programs[0].inputs))
    outputs = functions[0](*inputs)
    result = tree_map(
        lambda leaf: outputs[leaf.position] if isinstance(leaf, Returned) else getattr(leaf, "value", leaf),
        traced.result,
    )
    if not traced.backward:
        return result
    gradients = functions[1](*Gradients.of(traced).arguments(inputs, outputs))
    found = {id(argument.value): gradient for argument, gradient in zip(arguments, gradients, strict=False)}
    return result, [found.get(id(tensor)) for tensor in case.learners(case.args)]


def _passed(argument: Argument, formal: object) -> object:
    by_value = isinstance(formal, Tensor) and not isinstance(argument.value, torch.Tensor)
    return torch.tensor(argument.value, dtype=torch.float64) if by_value else argument.value


def _terms(program: Program) -> int:
    nodes = walk(*(step.body for step in program.steps if isinstance(step, Definition)))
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
