"""Schedules other than the cost model's pick, which at the sizes of a test seldom loops or splits."""

import math
from dataclasses import replace

from nautilus import codegen, runtime
from nautilus.ir.space import Decision, Setting
from nautilus.ir.tile import Loop
from nautilus.schedules.stage import StageSearch
from nautilus.schedules.targets import DEFAULT


def unpruned(plan, backend="triton"):
    """The plan with the families that bounds and the cost model would drop."""
    stages = (StageSearch(stage.program, Setting(DEFAULT, backend), math.inf).stage for stage in plan.stages)
    return replace(plan, stages=tuple(stages))


def tile_sum(choice, letter):
    """The size of the tiles along the results' axes, `i`, or along the loops, `j`."""
    return sum(size for knob, size in choice.knobs.items() if knob[0] == letter)


def loops(choice, split):
    return tile_sum(choice, "j") > 0 and ("split" in choice.knobs) == split


def looping(plan, split=False):
    """Each stage that can be in a loop of several steps, or in a split one, with as few blocks as may be."""

    def choose(stage):
        candidates = [choice for choice in stage.choices if loops(choice, split)] or stage.choices
        name = max(candidates, key=lambda choice: choice.family.count(" i")).family
        family = [choice for choice in candidates if choice.family == name]
        tiles = sorted({tile_sum(choice, "j") for choice in family})[-3:]
        stepping = (choice for choice in family if tile_sum(choice, "j") == tiles[0])
        return max(stepping, key=lambda choice: (tile_sum(choice, "i"), -abs(choice.knobs.get("split", 0) - 3)))

    return Decision(plan, tuple(map(choose, plan.stages)))


def at_random(plan, chance, samples=4):
    """Any family, CUDA's if it has any. Of a few settings of its knobs, the largest rows run soonest."""

    def choose(stage):
        families = list(dict.fromkeys(choice.family for choice in stage.choices))
        family = chance.choice([name for name in families if name.startswith("cuda")] or families)
        members = chance.choices([choice for choice in stage.choices if choice.family == family], k=samples)
        return max(members, key=lambda choice: tile_sum(choice, "i"))

    return Decision(plan, tuple(map(choose, plan.stages)))


def steps_run(schedule):
    """Blocks times the steps of their loops, which is what a CPU's time goes by."""
    size = schedule.bucket.typical

    def steps(kernel, body):
        loops = (statement for statement in body if isinstance(statement, Loop))
        return 1 + sum(size(s.axis.size) / kernel.tiles[s.axis] * steps(kernel, s.body) for s in loops)

    return sum(size(kernel.blocks) * steps(kernel, kernel.body) for kernel in schedule.kernels)


def interpreted(schedule):
    return runtime.load(codegen.module_source(schedule, interpret=True), schedule.name, interpret=True)


def on_gpu(schedule):
    """For arguments and results on the CPU."""
    kernel = runtime.load(codegen.module_source(schedule), schedule.name)
    return lambda *args: [output.cpu() for output in kernel(*(arg.cuda() for arg in args))]
