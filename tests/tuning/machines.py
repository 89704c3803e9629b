"""A machine with no GPU: it runs candidates on the tile evaluator, and makes up their times."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from nautilus.codegen import Resources
from nautilus.frontend import trace
from nautilus.ir import tile_evaluate
from nautilus.ir.space import Setting, Site
from nautilus.pipeline import search
from nautilus.schedules.targets import DEFAULT
from nautilus.tuning.builds import Builder
from nautilus.tuning.efforts import EFFORTS
from nautilus.tuning.pool import Inline
from nautilus.tuning.records import Records
from nautilus.tuning.tuner import Control, Tuner

SETTING = Setting(DEFAULT, "triton")


def row_sums(x):
    return (x * x).sum(-1)


def prefers_four_warps(kernel):
    return 50.0 + 10 * abs(kernel.knobs["warps"] - 4)


class Simulated:
    """`speed` gives a kernel's microseconds, and `sabotage` may change a tile program before it runs."""

    name, device = "simulated", torch.device("cpu")

    def __init__(self, speed=prefers_four_warps, sabotage=lambda program: program, seconds_a_trial=0.25):
        self.speed, self.sabotage, self.seconds_a_trial = speed, sabotage, seconds_a_trial
        self.clock, self.timed, self._spent = 0.0, 0, None

    @contextmanager
    def session(self):
        yield

    def load(self, program):
        def run(*args):
            if self._spent is None:
                return tile_evaluate.run(self.sabotage(program), args)
            self._spent += sum(map(self.speed, program.kernels)) or 500.0
            return [None] * len(program.outputs)

        return run

    def timers(self, functions, args, floor_us):
        self.clock += self.seconds_a_trial
        self.timed += len(functions)
        times = [self._time(function, args) for function in functions]
        return [lambda _, us=us: us for us in times]

    def _time(self, function, args):
        self._spent = 0.0
        try:
            function(*args)
            return self._spent
        finally:
            self._spent = None

    def settle(self):
        pass

    def now(self):
        return self.clock

    def rest(self, seconds):
        self.clock += seconds


@dataclass
class Unbuilt:
    """Stands for a build, which takes Triton half a second."""

    kernel: object
    bucket: object
    target: object

    def __call__(self):
        return Resources(32, 0, 0)

    def __repr__(self):
        return repr((self.kernel.name, self.kernel.notes))


class Searched:
    """A function's search space, which can be tuned many times."""

    def __init__(self, function, *args, setting=SETTING):
        traced = trace(function, args)
        (self.program,), self.setting = traced.programs, setting
        self.args = [argument.value for argument in traced.arguments[0]]
        self.pieces = search(self.program, setting)
        self.spaces = list(dict.fromkeys(piece.space for piece in self.pieces if isinstance(piece, Site)))

    def tuner(self, machine, effort="quick", job=Unbuilt, **control):
        builder, records = Builder(DEFAULT, Inline(), job), Records(machine.name, self.setting)
        return Tuner(self.pieces, builder, machine, records, EFFORTS[effort], Control(**control))

    def tune(self, machine, *args, **settings):
        return list(self.tuner(machine, *args, **settings).run(self.program, self.args).values())

    def record(self):
        return Records(Simulated.name, self.setting).find(self.spaces[0])


def without_last_block(program):
    """A fault that generators really make: the grid is one block short."""

    def shortened(kernel):
        return replace(kernel, blocks=kernel.blocks - 1)

    steps = (replace(s, kernel=shortened(s.kernel)) if hasattr(s, "kernel") else s for s in program.steps)
    return replace(program, steps=tuple(steps))


def warps_of(program):
    return program.kernels[0].knobs["warps"]
