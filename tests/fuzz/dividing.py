"""The plans that only large tensors get, made for small ones."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest import mock

from nautilus.errors import Unsupported
from nautilus.ir.space import Setting
from nautilus.schedules import fills, precision, tables
from nautilus.schedules.stage import StageSearch
from nautilus.schedules.targets import DEFAULT

DIVIDERS = {
    "with tables": tables.with_tables,
    "with fills hidden": fills.with_fills_hidden,
    "in parts": partial(precision.in_parts, target=DEFAULT),
    "in parts in one loop": partial(precision.in_parts, target=DEFAULT, one_loop=True),
}


@mock.patch.multiple(tables, SHORTEST_LOOP=32)
@mock.patch.multiple(fills, LEAST_POWERS=1, POWERS_FOR_EACH_BIAS=1)
@mock.patch.multiple(precision, SHORTEST=8, SHORTEST_MIXED=64, NARROWEST=2, NARROWEST_IN_ONE_LOOP=2)
def divided(plan, backend, chance):
    """The plan after any one of the divisions that apply to it, or else as it is."""
    for how in chance.sample(list(DIVIDERS), len(DIVIDERS)):
        programs = [part for stage in plan.stages for part in DIVIDERS[how](stage.program) or [stage.program]]
        if programs != [stage.program for stage in plan.stages]:
            with suppress(Unsupported):
                stages = tuple(StageSearch(program, Setting(DEFAULT, backend)).stage for program in programs)
                return replace(plan, name=f"{plan.name}, {how}", stages=stages)
    return plan
