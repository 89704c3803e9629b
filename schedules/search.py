"""The search over a region: which variant of its algebra, and where to cut it, by branch and bound."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nautilus.errors import Unsupported
from nautilus.ir.algebra import Program
from nautilus.ir.expr import Tensor
from nautilus.ir.space import Choice, Plan, Setting, Space, Variant
from nautilus.schedules.cuts import Cut, Cuts
from nautilus.schedules.fills import with_fills_hidden
from nautilus.schedules.library import LIBRARY
from nautilus.schedules.precision import in_parts
from nautilus.schedules.regions import region_key
from nautilus.schedules.stage import SLACK, StageSearch
from nautilus.schedules.tables import with_tables
from nautilus.schedules.twins import are_parted

MOST_PLANS_SEARCHED, MOST_PLANS_BOUNDED, MOST_PLANS_KEPT, MOST_PLANS_IN_PARTS = 10, 60, 4, 2
PLAN_SLACK, HANDICAP = 1.3, 2.0
GUESSED = 0.8  # the most that a guess may gain in rank, so that the plan which it beats stays in the race
BULKY = 8  # times the results' elements: storing more than that has to be clearly faster


class _Offer(NamedTuple):
    variant: Variant
    chosen: frozenset[Cut]
    floor: float
    excess: float

    @property
    def rank(self) -> tuple[float, float]:
        return self.floor + self.excess, self.floor


class _Search:
    def __init__(self, region: Program, variants: Sequence[Variant], setting: Setting, exhaustive: bool) -> None:
        self.region, self.setting, self.exhaustive = region, setting, exhaustive
        self.cuts = {variant: Cuts(region, variant) for variant in variants}
        self.stages: dict[object, StageSearch] = {}
        self.seen: set[tuple[StageSearch, ...]] = set()
        self.frontier: dict[tuple[StageSearch, ...], _Offer] = {}
        self.plans: dict[Plan, float] = {}  # each with the time by which it is ranked
        self.pruned: list[str] = []

    def stage(self, program: Program) -> StageSearch:
        if program.steps not in self.stages:
            self.stages[program.steps] = StageSearch(program, self.setting, math.inf if self.exhaustive else SLACK)
        return self.stages[program.steps]

    def offer(self, variant: Variant, chosen: frozenset[Cut], excess: float) -> None:
        """A plan is expected to miss its floor by the `excess` of the best one that differs from it in one cut."""
        stages = tuple(map(self.stage, self.cuts[variant].stages(chosen)))
        if stages not in self.seen:
            self.seen.add(stages)
            self.frontier[stages] = _Offer(variant, chosen, sum(stage.floor_us for stage in stages), excess)
        elif stages in self.frontier and excess < self.frontier[stages].excess:
            self.frontier[stages] = self.frontier[stages]._replace(excess=excess)

    def name(self, variant: Variant, chosen: frozenset[Cut]) -> str:
        stored = [str(n) for n, cut in enumerate(self.cuts[variant].candidates) if cut in chosen]
        return variant.name + (f", storing {'+'.join(stored)}" if stored else "")

    def seeds(self) -> Iterator[tuple[Variant, set[Cut]]]:
        """Each variant as one stage, and the simplest with its products as plain as eager has them."""
        for variant, cuts in self.cuts.items():
            yield from ((variant, set()), (variant, cuts.aligning))
        simplest, cuts = list(self.cuts.items())[-1]
        yield simplest, cuts.aligning | cuts.operands
        yield simplest, cuts.aligning | cuts.operands | cuts.products

    def run(self) -> None:
        for variant, stored in self.seeds():
            self.offer(variant, frozenset(stored), -math.inf)
        best, searched = math.inf, 0
        while self.frontier:
            stages = min(self.frontier, key=lambda stages: self.frontier[stages].rank)
            variant, chosen, floor, _ = self.frontier.pop(stages)
            name = self.name(variant, chosen)
            if not self.exhaustive and (floor > best or (self.plans and searched >= MOST_PLANS_SEARCHED)):
                why = f"needs {floor:.3g} µs at least" if floor > best else "is past the bound on plans"
                self.pruned.append(f"plan [{name}] {why}")
                continue
            searched += 1
            estimate = self.consider(name, variant, stages)
            # One cut more or less is tried only where cutting has paid so far.
            if self.exhaustive or estimate <= PLAN_SLACK * best or not chosen:
                for cut in self.cuts[variant].candidates:
                    if self.exhaustive or len(self.seen) < MOST_PLANS_BOUNDED:
                        self.offer(variant, chosen ^ {cut}, estimate - floor)
            best = min(best, estimate)
        self.guess("with tables of its masks", with_tables)
        self.guess("with its fills hidden", with_fills_hidden)
        if self.setting.products == "ieee" and self.setting.parts:
            self.add_parts()

    def add_parts(self) -> None:
        stored, looped = (
            self.staged(how, partial(in_parts, target=self.setting.target, one_loop=one_loop), MOST_PLANS_IN_PARTS)
            for how, one_loop in (("in parts", False), ("in parts in one loop", True))
        )
        for plan, parted in stored:
            self.plans[parted] = self.plans[plan] * parted.estimate_us / plan.estimate_us
        # The rate of one loop is a guess too, so it comes first only where it is clearly faster.
        least = GUESSED * min(self.plans.values(), default=0)
        for plan, parted in looped:
            self.plans[parted] = max(self.plans[plan] * parted.estimate_us / plan.estimate_us / GUESSED, least)

    def guess(self, how: str, divide: Callable[[Program], list[Program] | None]) -> None:
        """What data hides is a guess, so the plan that hides less stays in the race."""
        for plan, divided in self.staged(how, divide, 1):
            if divided.estimate_us < GUESSED * plan.estimate_us:
                self.plans[divided] = GUESSED * self.plans[plan]

    def staged(self, how: str, divide: Callable[[Program], list[Program] | None], most: int) -> list[tuple[Plan, Plan]]:
        """The best plans that can be divided, each beside what it is divided into."""
        found: list[tuple[Plan, Plan]] = []
        for plan in sorted(self.plans, key=self.plans.__getitem__):
            programs = [part for stage in plan.stages for part in divide(stage.program) or [stage.program]]
            if programs != [stage.program for stage in plan.stages]:
                with suppress(Unsupported):
                    stages = tuple(self.stage(program).stage for program in programs)
                    found.append((plan, Plan(f"{plan.name}, {how}", stages, plan.rewrites)))
            if len(found) == most:
                break
        return found

    def consider(self, name: str, variant: Variant, stages: tuple[StageSearch, ...]) -> float:
        if are_parted(variant.terms, [stage.program for stage in stages]):
            self.pruned.append(f"plan [{name}] would hold a sum against the maximum of another copy of it")
            return math.inf
        try:
            found = tuple(stage.stage for stage in stages)
        except Unsupported as reason:
            self.pruned.append(f"plan [{name}]: {reason}")
            return math.inf
        repairs = dict.fromkeys(line for stage in stages for line in stage.repairs)
        plan = Plan(name, found, (*variant.rules, *repairs))
        # Users count on memory that grows with their tensors, and on getting the generator that they ask for.
        backends = {
            stage.search.families[c.family].backend for stage in stages for c in stage.stage.choices[:1] if c.knobs
        }
        handicaps: float = is_expansive(plan, self.region) + (self.setting.backend == "cuda" and "cuda" not in backends)
        handicaps += 0.5 * (_stored(plan, self.region) > BULKY * _elements(self.region.outputs, self.region) > 0)
        # Of plans that the model can hardly tell apart, the earlier variant and the fewer stages come first.
        lateness = list(self.cuts).index(variant) + len(stages) - 1
        self.plans[plan] = plan.estimate_us * HANDICAP**handicaps * (1 + 0.01 * lateness)
        return self.plans[plan]


def _elements(values: Sequence[object], region: Program) -> int:
    return sum(region.bucket.typical(value.numel) for value in values if isinstance(value, Tensor))


def _stored(plan: Plan, region: Program) -> int:
    return _elements([tensor for stage in plan.stages[:-1] for tensor in stage.program.outputs], region)


def is_expansive(plan: Plan, region: Program) -> bool:
    return _stored(plan, region) > _elements([*region.inputs, *region.outputs], region)


def _only_adds_to(plan: Plan, best: Plan) -> bool:
    """Whether a plan has the work of each stage of a better one, and more stages besides: tuning it gains nothing."""

    def is_repeated(first: Choice) -> bool:
        alike = (stage.choices[0] for stage in plan.stages if stage.choices[0].family == first.family)
        return any(math.isclose(choice.estimate_us, first.estimate_us, rel_tol=0.01) for choice in alike)

    same = all(is_repeated(stage.choices[0]) for stage in best.stages)
    longer = len(plan.stages) > len(best.stages) and plan.estimate_us < 1.05 * best.estimate_us
    return longer and same and not any(choice.family == LIBRARY for stage in plan.stages for choice in stage.choices)


def explore(
    region: Program, variants: Sequence[Variant], setting: Setting, notes: Sequence[str] = (), exhaustive: bool = False
) -> Space:
    """The plans worth tuning. An `exhaustive` search prunes nothing by bounds; it is for testing those."""
    search = _Search(region, variants, setting, exhaustive)
    search.run()
    if not search.plans:
        raise Unsupported("; ".join(search.pruned))
    plans = sorted(search.plans, key=search.plans.__getitem__)
    close = [plan for plan in plans if search.plans[plan] <= PLAN_SLACK * search.plans[plans[0]]]
    kept = [plan for n, plan in enumerate(close) if not any(_only_adds_to(plan, better) for better in close[:n])]
    del kept[MOST_PLANS_KEPT:]
    slower = [
        f"plan [{plan.name}] would take about {plan.estimate_us:.3g} µs"
        + (", and stores more than it reads" if is_expansive(plan, region) else "")
        for plan in plans
        if plan not in kept
    ]
    within = (
        line
        for stage in search.stages.values()
        if stage.program in [s.program for s in kept[0].stages]
        for line in stage.search.pruned
    )
    return Space(region_key(region), region, tuple(kept), (*notes, *slower, *search.pruned, *within))
