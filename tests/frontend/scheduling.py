"""Running functions as the cost model schedules them, on an evaluator in place of a GPU."""

import math
from dataclasses import replace

from nautilus import codegen, pipeline, runtime
from nautilus.ir import tile_evaluate
from nautilus.ir.evaluate import Memory, evaluate
from nautilus.ir.link import link
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.space import Decision, Setting, Site
from nautilus.schedules.targets import DEFAULT
from tests.frontend.lifting import Evaluated
from tests.schedules.running import spaces_of

LARGEST_TILE = 1 << 20  # as in Triton


class Scheduled(Evaluated):
    """The tile programs of the best plans and families."""

    def runnable(self, program):
        schedule = _scheduled(program, lambda stage: _coarsened(stage, stage.choices[0]))
        return lambda *args: tile_evaluate.run(schedule, args)


class Interpreted(Evaluated):
    """The best plans as generated Triton in its interpreter, which takes its time over each block."""

    def runnable(self, program):
        source = codegen.module_source(_scheduled(program, _with_fewest_blocks), interpret=True)
        return runtime.load(source, program.name, interpret=True)


class Staged(Evaluated):
    """The stages of the best plans, with their cuts and rewrites, on the algebra's evaluator. It is much quicker."""

    def runnable(self, program):
        pieces = pipeline.search(program, Setting(DEFAULT, "triton"))
        return lambda *args: _run_pieces(program, pieces, args)


def _run_pieces(program, pieces, args):
    memory = Memory(program.inputs, args)
    for piece in pieces:
        if isinstance(piece, Site):
            region = piece.space.program
            values = dict(zip(region.inputs, map(memory.value, piece.program.inputs), strict=True))
            for stage in (stage.program for stage in piece.space.plans[0].stages):
                results = evaluate(stage, [values[value] for value in stage.inputs], wide=False)
                values.update(zip(stage.outputs, results, strict=True))
            for ours, formal in zip(piece.program.outputs, region.outputs, strict=True):
                memory.values[ours.name] = values[formal]
        else:
            memory.run(piece)
    return tuple(map(memory.value, program.outputs))


def _scheduled(program, pick):
    pieces = pipeline.search(program, Setting(DEFAULT, "triton"))
    plans = {space: space.plans[0] for space in spaces_of(pieces)}
    decisions = {space: Decision(plan, tuple(map(pick, plan.stages))) for space, plan in plans.items()}
    return link(program, pieces, decisions)


def _with_fewest_blocks(stage):
    leaders = {choice.family: choice for choice in reversed(stage.choices)}
    size = stage.program.bucket.typical
    coarse = (_coarsened(stage, choice) for choice in leaders.values())
    return min(coarse, key=lambda choice: sum(size(kernel.blocks) for kernel in stage.lower(choice).kernels))


def _coarsened(stage, choice):
    """With tiles far larger than a GPU could hold, since the evaluator takes its time over each."""
    kernels = stage.lower(choice).kernels
    tiles = dict(kernels[0].tiles) if kernels else {}
    knobs = {knob: {"split": 2, "tma": 0}.get(knob, value) for knob, value in choice.knobs.items()}
    for axis in sorted(tiles, key=lambda axis: axis.name):
        room = LARGEST_TILE * tiles[axis] // math.prod(tiles.values())
        if axis.name in knobs:
            whole = power_of_two_above(stage.program.bucket.largest(axis.size))
            knobs[axis.name] = tiles[axis] = max(tiles[axis], min(whole // 2, room))  # two tiles, if there is room
    return replace(choice, knobs=knobs)
