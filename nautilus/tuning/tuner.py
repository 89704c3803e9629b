"""The tuner: builds candidates ahead, times them, checks those that lead, and races the best few of each region."""

import logging
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nautilus.errors import DeviceLost, NonePassed
from nautilus.ir.algebra import Program, Update
from nautilus.ir.space import Choice, Decision, Piece, Plan, Space, Stage
from nautilus.tuning.builds import MOST_SPILL_BYTES, Build, Builder, find_choice, label
from nautilus.tuning.contest import Contest
from nautilus.tuning.efforts import Effort
from nautilus.tuning.inputs import region_arguments
from nautilus.tuning.known import Known
from nautilus.tuning.ledger import Ledger
from nautilus.tuning.machine import Machine
from nautilus.tuning.pool import Lost
from nautilus.tuning.records import Records
from nautilus.tuning.rig import Rig
from nautilus.tuning.trials import DANGEROUS, LASTING, Outcome, Trial

log = logging.getLogger("nautilus.tuning")
RACE_SHARE, MOST_RACE_SECONDS, LEAST_SHARE = 0.12, 3.0, 0.4
SMALL_SHARE = 0.4  # of its plan's time
BACKLOG = 1.5  # candidates under way for each builder, so that none is idle during a trial
# A plan is timed stage by stage on a cold cache, which makes one of several stages look slower than it is.
CLOSE_CHOICE, CLOSE_PLAN, STAGE_DOUBT_US = 1.08, 1.2, 1.5


@dataclass(frozen=True)
class Progress:
    """Times are for the whole function. `best_us` is None until every region has one."""

    trials: int
    best_us: float | None
    floor_us: float
    seconds: float


@dataclass(frozen=True)
class Control:
    """How the caller limits and follows a search. Once `stop` is set, the best so far is taken."""

    seconds: float | None = None  # in place of the effort's
    began: float | None = None  # on the machine's clock, if the budget has been running since before the tuner
    watch: Callable[[Progress], None] = lambda _: None
    stop: threading.Event = field(default_factory=threading.Event)
    ledger: Ledger = field(default_factory=Ledger)


class Tuner:
    """Decides each space of one program."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        builder: Builder,
        machine: Machine,
        records: Records,
        effort: Effort,
        control: Control,
    ) -> None:
        self._pieces, self._builder, self._machine, self._records = pieces, builder, machine, records
        self._effort, self._control = effort, control
        self._began = machine.now() if control.began is None else control.began
        self._known = Known(pieces, records, effort.name)
        self._counts = self._known.counts
        self._rig = Rig(machine, builder, records.setting, self._barred)
        self._contests: dict[str, Contest] = {}
        self._spaces: list[Space] = []
        self._pending: list[tuple[Contest, Build]] = []
        self._wrong_plans: set[Plan] = set()
        self._heard = 0
        self.complete = True  # whether the effort was spent in full

    def run(self, program: Program, args: Sequence[Any]) -> dict[Space, Decision]:
        decisions = dict(self._known.replayed)
        self._spaces = [space for space in self._counts if space not in decisions and _can_be_timed(space)]
        self._open_contests()
        try:
            with self._machine.session():
                try:
                    decisions |= self._tune(program, args, [space for space in self._counts if space not in decisions])
                finally:
                    self._rig.release()
        finally:
            self._builder.cancel()
            spent = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self._rig.seconds.items())
            log.debug("%s: %d trials, %.2f s in all; %s", program.name, self._heard, self._elapsed, spent)
        return {space: decisions[space] for space in self._counts}

    def _tune(self, program: Program, args: Sequence[Any], undecided: list[Space]) -> dict[Space, Decision]:
        for stage in (stage for space in self._spaces for stage in space.plans[0].stages):
            if self._contests[stage.key].take(stage.choices[0]):
                self._start(self._contests[stage.key], stage.choices[0])
        self._fill(math.inf)
        self._find_arguments(program, args)
        self._await_first_build()
        due = self._effort.budget(len(self._spaces))
        budget = due if self._control.seconds is None else self._control.seconds
        end = max(budget, self._elapsed + LEAST_SHARE * budget)
        self._explore(end - min(RACE_SHARE * budget, MOST_RACE_SECONDS))
        self._builder.cancel()
        self.complete &= not self._control.stop.is_set() and budget >= due
        by_weight = sorted(self._spaces, key=lambda space: -self._counts[space] * self._expected_us(space))
        winners = {space: won for space in by_weight if (won := self._decide(space, racing=self._elapsed < end + 1))}
        return winners | self._builder.model_picks((space for space in undecided if space not in winners), self._barred)

    @property
    def _elapsed(self) -> float:
        return self._machine.now() - self._began

    def _barred(self, stage: Stage, choice: Choice) -> bool:
        trial = self._contests[stage.key].trials.get(label(choice)) if stage.key in self._contests else None
        return self._known.barred(stage, choice) or (trial is not None and trial.outcome in DANGEROUS)

    def _open_contests(self) -> None:
        self._contests = {}
        for space in self._spaces:
            self._rig.place(space)
            recorded = [trial.choice for record in self._records.similar(space) for trial in record.winners]
            for stage in (stage for plan in space.plans for stage in plan.stages if stage.key not in self._contests):
                self._contests[stage.key] = Contest(stage, self._effort, recorded, self._control.ledger.seed)
        for trial in self._known.trials:
            if trial.outcome in LASTING and trial.stage in self._contests:
                self._contests[trial.stage].remember(trial)
        self._began -= self._control.ledger.open([self._records.name(space) for space in self._counts])
        self._catch_up()

    def _catch_up(self) -> None:
        """Take in what other workers have found, and leave them what they are trying."""
        finished, claimed = self._control.ledger.news()
        for trial in finished:
            if trial.stage in self._contests:
                self._contests[trial.stage].remember(trial)
        for stage, name in claimed:
            if stage in self._contests:
                self._contests[stage].taken.add(name)

    def _find_arguments(self, program: Program, args: Sequence[Any]) -> None:
        def function_of(space: Space) -> Any:
            decision = self._known.replayed.get(space) or self._builder.model_picks([space], self._barred)[space]
            return self._rig.whole(space, decision)

        found = region_arguments(program, self._pieces, args, self._spaces, function_of, self._machine.device)
        try:
            with self._rig.phase("arguments"):
                for space, region_args in found if self._spaces else ():
                    self._rig.region_args[space] = region_args
        except Exception as error:  # the real call will show it, if it is the user's
            self._machine.settle()
            log.info("the later regions of %s are not tuned: %s", program.name, error)
            self.complete &= not isinstance(error, torch.OutOfMemoryError)
        self._spaces = [space for space in self._spaces if space in self._rig.region_args]
        self._drop_unreachable()

    def _drop_unreachable(self) -> None:
        """Keep the contests that a remaining space needs, each on a stage of such a space."""
        stages = {s.key: s for space in self._spaces[::-1] for plan in space.plans[::-1] for s in plan.stages[::-1]}
        self._contests = {key: contest for key, contest in self._contests.items() if key in stages}
        for key, contest in self._contests.items():
            contest.stage = stages[key]
        self._pending = [pair for pair in self._pending if pair[0].stage.key in self._contests]

    # Exploring

    def _plan_us(self, plan: Plan) -> float:
        return sum(self._contests[stage.key].expected_us for stage in plan.stages)

    def _is_timed(self, plan: Plan) -> bool:
        return plan not in self._wrong_plans and all(self._contests[stage.key].best_us for stage in plan.stages)

    def _expected_us(self, space: Space) -> float:
        return min(map(self._plan_us, list(filter(self._is_timed, space.plans)) or space.plans))

    def _holding_back(self) -> set[Contest]:
        """The small stages without whose times a plan that would lead cannot enter the race."""
        found: set[Contest] = set()
        for space in self._spaces:
            best = self._expected_us(space)
            for plan in space.plans:
                untimed = [c for c in (self._contests[stage.key] for stage in plan.stages) if not c.best_us]
                guessed = sum(contest.expected_us for contest in untimed)
                if guessed / SMALL_SHARE < self._plan_us(plan) < best - guessed:
                    found.update(untimed)
        return found

    def _went_wrong(self, space: Space) -> bool:
        return any(trial.outcome in DANGEROUS for trial in self._trials_of(space))

    def _most_deserving(self, spaces: Sequence[Space]) -> Contest | None:
        """Trials go where the most time may yet be saved, and to plans that may yet win."""
        worth: dict[Contest, float] = {}
        for space in spaces:
            best = max(self._expected_us(space), 1e-3)
            for plan in space.plans:
                if any(map(self._is_timed, space.plans)) and sum(stage.floor_us for stage in plan.stages) > 1.1 * best:
                    continue
                chance = min(1.0, best / max(self._plan_us(plan), 1e-3)) ** 4
                for contest in (self._contests[stage.key] for stage in plan.stages):
                    gap = max(contest.expected_us - contest.stage.floor_us, 0.1 * contest.expected_us)
                    if not contest.proposed:  # however small it is, its plan cannot win without it
                        gap = max(gap, best - self._plan_us(plan))
                    worth[contest] = worth.get(contest, 0) + self._counts[space] * chance * gap
        running = [contest for contest in worth if not contest.finished]
        return max(running, key=lambda contest: worth[contest] / (0.2 + contest.proposed), default=None)

    def _start(self, contest: Contest, choice: Choice) -> None:
        with self._rig.phase("lowering"):
            self._control.ledger.claim(contest.stage.key, choice)
            self._pending.append((contest, self._builder.start(contest.stage, choice)))

    def _fill(self, end: float, spaces: Sequence[Space] | None = None) -> None:
        """Keep each worker busy."""
        while len(self._pending) <= BACKLOG * self._builder.workers.size and self._elapsed < end:
            self._catch_up()
            with self._rig.phase("proposing"):
                contest = self._most_deserving(self._spaces if spaces is None else spaces)
                choice = contest.propose() if contest else None
            if contest is None or self._control.stop.is_set():
                return
            if choice:
                self._start(contest, choice)

    def _explore(self, end: float) -> None:
        while not self._control.stop.is_set():
            if self._elapsed < end:
                self._fill(end)
            else:
                self._keep_to_the_unchecked()
            if not self._pending:
                return
            if ready := self._ready():
                self._pending.remove(ready)
                self._try(*ready)

    def _keep_to_the_unchecked(self) -> None:
        """Time is up, but no region is left unchecked, and no leading plan is lost for want of a small stage."""
        unchecked = [space for space in self._spaces if not any(map(self._is_timed, space.plans))]
        if urgent := list(filter(self._went_wrong, unchecked)):
            self._fill(math.inf, urgent)
            return
        needed = {self._contests[stage.key] for space in unchecked for stage in space.plans[0].stages}
        for contest in self._holding_back():
            needed.add(contest)
            if not contest.proposed and contest.take(contest.stage.choices[0]):
                self._start(contest, contest.stage.choices[0])
        self._pending = [pair for pair in self._pending if pair[0] in needed and not pair[0].best_us]

    def _ready(self) -> tuple[Contest, Build] | None:
        """A candidate that is built. If there is none, a short while is spent on something else, or in waiting."""
        ready = next((pair for pair in self._pending if pair[1].done), None)
        if ready is None and not self._rig.prepare_a_gate(self._spaces):
            with self._rig.phase("waiting"):
                futures = [f for _, build in self._pending for f in build.futures if not f.done()]
                wait(futures, timeout=0.1, return_when=FIRST_COMPLETED)
        return ready

    def _await_first_build(self) -> None:
        """However slowly the builders start, some of the budget is left for trials."""
        while self._pending and not self._control.stop.is_set() and not self._ready():
            pass

    def _try(self, contest: Contest, build: Build) -> None:
        stage, choice = contest.stage, build.choice
        if failure := build.failure:
            passing = isinstance(failure, Lost) or "[Errno " in str(failure)  # such as a full disk
            self._hear(contest, choice, "lost" if passing else "unbuildable", detail=str(failure))
            return
        used = build.resources
        detail = f"{used.registers} registers, {used.spill_bytes} bytes spilled, {used.shared_bytes} shared"
        if used.spill_bytes > MOST_SPILL_BYTES and contest.best_us:
            self._hear(contest, choice, "spills", detail=detail)
            return
        try:
            log.debug("%5.2f s running [%s]", self._elapsed, label(choice))  # the last line, if it hangs
            with self._control.ledger.running(stage.key, choice):
                us = self._rig.time(stage, choice, contest.best_us)
                leads = us < (contest.best_us or math.inf)
                complaint = self._rig.complaint_of_choice(stage, choice) if leads else None
        except torch.OutOfMemoryError:
            self.complete &= any(any(map(self._is_timed, space.plans)) for space in self._spaces)
            self._hear(contest, choice, "memory")
            contest.closed |= sum(trial.outcome == "memory" for trial in contest.trials.values()) > 2
        except Exception as error:
            self._crashed(contest, choice, error)
        else:
            self._hear(contest, choice, *(("wrong", None, complaint) if complaint else ("timed", us, detail)))

    def _crashed(self, contest: Contest, choice: Choice, error: Exception) -> None:
        detail = f"{type(error).__name__}: {error}"
        log.debug("%s raised", label(choice), exc_info=error)
        try:
            self._machine.settle()
        except Exception:
            self._hear(contest, choice, "crashed", detail=detail)
            for space in self._spaces:
                self._records.keep(space, "none", self._trials_of(space), None, [])
            raise DeviceLost(f"a candidate left the GPU unusable, and will not be tried again: {detail}") from error
        self._hear(contest, choice, "lost", detail=detail)

    def _hear(
        self, contest: Contest, choice: Choice, outcome: Outcome, us: float | None = None, detail: str = ""
    ) -> None:
        name, trial = contest.stage.program.name, Trial.of(contest.stage.key, choice, outcome, us, detail)
        contest.hear(trial)
        self._heard += 1
        self._control.ledger.finish(trial)
        times = f"floor {contest.stage.floor_us:.2f}, estimate {choice.estimate_us:.2f}, time {us or math.nan:.2f} µs"
        log.debug("%5.2f s %s [%s] %s: %s; %s", self._elapsed, name, label(choice), outcome, times, detail)
        if outcome == "wrong":
            _report_bug(f"[{label(choice)}] of {name}", detail)
        timed = all(any(map(self._is_timed, space.plans)) for space in self._spaces)
        best = sum(self._counts[space] * self._expected_us(space) for space in self._spaces)
        floor = sum(self._counts[s] * min(sum(t.floor_us for t in p.stages) for p in s.plans) for s in self._spaces)
        self._control.watch(Progress(self._heard, best if timed else None, floor, self._elapsed))

    # Deciding

    def _trials_of(self, space: Space) -> list[Trial]:
        keys = dict.fromkeys(stage.key for plan in space.plans for stage in plan.stages)
        return [trial for key in keys for trial in self._contests[key].trials.values()]

    def _line_ups(self, space: Space) -> Iterator[tuple[Decision, bool]]:
        """Each plan's best choices, marked, and the same with one stage's choice changed."""
        for plan in filter(self._is_timed, space.plans):
            rankings = [self._contests[stage.key].ranking for stage in plan.stages]
            best = [ranking[0] for ranking in rankings]
            others = [
                [*best[:n], trial, *best[n + 1 :]]
                for n, ranking in enumerate(rankings)
                for trial in ranking[1 : self._effort.finalists]
            ]
            for trials in (best, *others):
                choices = (find_choice(stage, trial.choice) for stage, trial in zip(plan.stages, trials, strict=True))
                yield Decision(plan, tuple(filter(None, choices)), sum(t.us or 0 for t in trials)), trials is best

    def _finalists(self, space: Space) -> list[Decision]:
        line_ups = sorted(self._line_ups(space), key=lambda pair: pair[0].measured_us or 0)
        best = self._expected_us(space)
        close = [d for d, _ in line_ups if (d.measured_us or 0) <= CLOSE_CHOICE * best][: self._effort.finalists]
        return close + [
            d
            for d, leads in line_ups
            if leads and d not in close and (d.measured_us or 0) <= CLOSE_PLAN * best + STAGE_DOUBT_US * len(d.choices)
        ]

    def _passes(self, space: Space, decision: Decision) -> bool:
        """Check a whole plan against the region's own algebra. A failure drops the choice at fault, or the plan."""
        complaint = self._rig.complaint(space, self._rig.whole(space, decision), repeated=True)
        if complaint is None:
            return True
        for stage, choice in zip(decision.plan.stages, decision.choices, strict=True):
            if found := self._rig.complaint(stage, self._rig.function(stage, choice), repeated=True):
                self._hear(self._contests[stage.key], choice, "wrong", detail=found)
                return False
        self._wrong_plans.add(decision.plan)
        _report_bug(f"the plan [{decision.plan.name}] of {space.program.name}", complaint)
        return False

    def _winner(self, space: Space, racing: bool) -> Decision | None:
        while finalists := self._finalists(space):
            if racing:
                times = self._rig.race(space, finalists, self._effort.rounds)
                finalists = [replace(d, measured_us=us) for d, us in zip(finalists, times, strict=True)]
                finalists.sort(key=lambda decision: decision.measured_us or 0)
                for d in finalists:
                    log.debug("race: %.2f µs [%s] %s", d.measured_us, d.plan.name, " | ".join(map(label, d.choices)))
            if self._passes(space, finalists[0]):
                return finalists[0]
        return None

    def _decide(self, space: Space, racing: bool) -> Decision | None:
        """None leaves the region to the cost model: nothing was timed, or nothing can be checked."""
        winner = None
        try:
            if any(map(self._is_timed, space.plans)) and self._rig.gate(space):
                winner = self._winner(space, racing)
        except torch.OutOfMemoryError:
            self.complete = False
        trials = self._trials_of(space)
        if winner:
            pairs = zip(winner.plan.stages, winner.choices, strict=True)
            winners = [self._contests[stage.key].trials[label(choice)] for stage, choice in pairs]
            self._records.keep(space, self._effort.name if self.complete else "none", trials, winner, winners)
        elif self._went_wrong(space) or self._wrong_plans & set(space.plans):
            self._records.keep(space, "none", trials, None, [])
            raise NonePassed(f"no candidate for {space.program.name} passed its check. This is a bug in Nautilus.")
        return winner


def _can_be_timed(space: Space) -> bool:
    """Integers that change with each run could leave their range as indices."""
    updated = [step.tensor for step in space.program.steps if isinstance(step, Update)]
    return all(tensor.dtype.is_floating_point for tensor in updated) and space.plans[0].estimate_us > 0


def _report_bug(what: str, complaint: str) -> None:
    warnings.warn(f"Nautilus dropped {what}, since {complaint}. This is a bug in Nautilus.", stacklevel=2)
