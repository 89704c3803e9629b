"""Running functions as the cost model schedules them, on the tile evaluator in place of a GPU."""

import math

from nautilus import pipeline
from nautilus.ir import tile_evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Decision, Setting
from nautilus.schedules.targets import DEFAULT
from tests.frontend.lifting import Evaluated
from tests.schedules.running import spaces_of


class Scheduled(Evaluated):
    def runnable(self, program):
        pieces = pipeline.search(program, Setting(DEFAULT, "triton"))
        plans = {space: space.plans[0] for space in spaces_of(pieces)}
        decisions = {space: Decision(plan, tuple(map(_coarsest, plan.stages))) for space, plan in plans.items()}
        schedule = link(program, pieces, decisions)
        return lambda *args: tile_evaluate.run(schedule, args)


def _coarsest(stage):
    """The member of the best family with the largest tiles, since the evaluator takes its time over each tile."""
    family = [choice for choice in stage.choices if choice.family == stage.choices[0].family]
    return max(
        family,
        key=lambda c: math.prod(n for knob, n in c.knobs.items() if knob[1:].isdigit()) / c.knobs.get("split", 1),
    )
