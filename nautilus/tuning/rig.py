"""Running candidates: their arguments, their gates, their times."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from nautilus.errors import InternalError, Unsupported
from nautilus.ir.evaluate import Memory
from nautilus.ir.space import Choice, Decision, Plan, Setting, Space, Stage
from nautilus.tuning.builds import Barred, Build, Builder, find_choice
from nautilus.tuning.gate import Gate
from nautilus.tuning.inputs import arguments, chained, run_in
from nautilus.tuning.machine import RACE_US, Function, Machine, race

log = logging.getLogger("nautilus.tuning")
TRIAL_US, HOPELESS = 1000.0, 1.3


class Rig:
    """Runs the stages of each space that was given a `place` and `region_args`. `seconds` says where its time went."""

    def __init__(self, machine: Machine, builder: Builder, setting: Setting, barred: Barred) -> None:
        self.machine, self._builder, self._setting, self._barred = machine, builder, setting, barred
        self.region_args: dict[Space, Sequence[Any]] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self._places: dict[Stage, tuple[Space, Plan]] = {}
        self._stage_args: dict[Stage, Sequence[Any]] = {}
        self._functions: dict[Build, Function] = {}
        self._gates: dict[Space | Stage, Gate | None] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = self.machine.now()
        try:
            yield
        finally:
            self.seconds[name] += self.machine.now() - began

    def place(self, space: Space) -> None:
        self._places |= {stage: (space, plan) for plan in space.plans for stage in plan.stages}

    def function(self, stage: Stage, choice: Choice) -> Function:
        build = self._builder.start(stage, find_choice(stage, choice) or choice)
        if build not in self._functions:
            if build.program is None:
                raise InternalError(f"a choice that was lowered once cannot be again: {build.refusal}")
            self._functions[build] = self.machine.load(build.program)
        return self._functions[build]

    def whole(self, space: Space, decision: Decision) -> Function:
        pairs = zip(decision.plan.stages, decision.choices, strict=True)
        return chained(space.program, [(s.program, self.function(s, c)) for s, c in pairs], self.machine.device)

    def args(self, stage: Stage) -> Sequence[Any]:
        """What the stages before it make of the region's arguments."""
        if stage not in self._stage_args:
            space, plan = self._places[stage]
            memory = Memory(space.program.inputs, self.region_args[space], self.machine.device)
            for earlier in plan.stages[: plan.stages.index(stage)]:
                choice = self._builder.first_working(earlier, self._barred).choice
                run_in(memory, earlier.program, self.function(earlier, choice))
            self._stage_args[stage] = arguments(stage.program, memory)
        return self._stage_args[stage]

    def gate(self, subject: Space | Stage) -> Gate | None:
        """None if there is no reference to check against."""
        if subject not in self._gates:
            args = self.region_args[subject] if isinstance(subject, Space) else self.args(subject)
            try:
                with self.phase("references"):
                    self._gates[subject] = Gate(subject.program, args, self._setting.products, self.machine.device)
            except (Unsupported, torch.OutOfMemoryError) as reason:
                log.info("%s cannot be checked: %s", subject.program.name, reason)
                self._gates[subject] = None
        return self._gates[subject]

    def prepare_a_gate(self, spaces: Sequence[Space]) -> bool:
        """Compute one reference that will be needed, if any is missing: work for while the builders are busy."""
        space = next((space for space in spaces if space not in self._gates), None)
        if space:
            self.gate(space)
        return space is not None

    def complaint_of_choice(self, stage: Stage, choice: Choice) -> str | None:
        space, plan = self._places[stage]
        if len(plan.stages) == 1 and self.gate(space):  # which saves computing the same reference twice
            return self.complaint(space, self.whole(space, Decision(plan, (choice,))))
        return self.complaint(stage, self.function(stage, choice))

    def complaint(self, subject: Space | Stage, function: Function, repeated: bool = False) -> str | None:
        gate = self.gate(subject)
        with self.phase("checking"):
            return (gate.complaint(function) or (gate.unsteadiness(function) if repeated else None)) if gate else None

    def time(self, stage: Stage, choice: Choice, best_us: float | None) -> float:
        """One look at a slow candidate, and a few milliseconds of a promising one."""
        args = self.args(stage)
        with self.phase("loading"):
            (timer,) = self.machine.timers([self.function(stage, choice)], args, stage.floor_us)
        with self.phase("timing"):
            first = timer(0)
            hopeless = best_us is not None and first > HOPELESS * best_us
            return first if hopeless or first > RACE_US else min(timer(TRIAL_US), timer(TRIAL_US))

    def race(self, space: Space, decisions: Sequence[Decision], rounds: int) -> list[float]:
        floor = sum(stage.floor_us for stage in decisions[0].plan.stages)
        with self.phase("racing"):
            timers = self.machine.timers([self.whole(space, d) for d in decisions], self.region_args[space], floor)
            return race(self.machine, timers, rounds if len(timers) > 1 else 1)

    def release(self) -> None:
        for held in (self.region_args, self._stage_args, self._gates, self._functions):
            held.clear()
