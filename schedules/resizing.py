"""One search for many sizes. A region met again in another bucket keeps its plans, and only gets new numbers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from nautilus.errors import Unsupported
from nautilus.ir.algebra import Program
from nautilus.ir.sizes import Bucket
from nautilus.ir.space import Plan, Setting, Space
from nautilus.schedules.regions import region_key
from nautilus.schedules.search import is_expansive
from nautilus.schedules.stage import StageSearch

FARTHEST = 32  # the factor in a size beyond which other plans may win


def space_at_any_size(region: Program, setting: Setting, search: Callable[[Program], Space]) -> Space:
    """The region's space, from an earlier search in this process if there is one near enough, or else from `search`."""
    searched = _searched(region.inputs, region.steps, setting)
    for earlier in sorted(searched, key=lambda space: _distance(space.program.bucket, region.bucket)):
        distance = _distance(earlier.program.bucket, region.bucket)
        if earlier.program.bucket == region.bucket:
            return earlier
        if distance <= FARTHEST and (space := _resized(earlier, region, setting)):
            return space
    searched.append(search(region))
    return searched[-1]


@lru_cache(maxsize=256)
def _searched(*region: object) -> list[Space]:
    return []


def _distance(first: Bucket, second: Bucket) -> float:
    limits = (sorted((first.limit(symbol), second.limit(symbol))) for symbol in first.hints)
    return max((high / low for low, high in limits), default=1)


def _resized(earlier: Space, region: Program, setting: Setting) -> Space | None:
    def in_bucket(stage: Program) -> Program:
        return replace(stage, bucket=Bucket({symbol: region.bucket.hints[symbol] for symbol in stage.bucket.hints}))

    plans: list[Plan] = []
    for plan in earlier.plans:
        with suppress(Unsupported):
            stages = tuple(StageSearch(in_bucket(stage.program), setting).stage for stage in plan.stages)
            plans.append(replace(plan, stages=stages))
    # What was cheap to store at a short length may grow with its square.
    plans = sorted((plan for plan in plans if not is_expansive(plan, region)), key=lambda plan: plan.estimate_us)
    note = f"the plans are those found for {dict(earlier.program.bucket.hints)}"
    return Space(region_key(region), region, tuple(plans), (note,)) if plans else None
