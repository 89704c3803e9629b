"""Holding each form of a random program against the oracle."""

import random

import torch

import nautilus
from nautilus.errors import Unsupported
from nautilus.frontend import trace
from nautilus.frontend.tracing import Returned
from nautilus.ir import tile_evaluate
from nautilus.ir.algebra import check
from nautilus.ir.evaluate import evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Setting
from nautilus.ir.tile_check import check_tile_program
from nautilus.pipeline import refuse_fallbacks, search
from nautilus.schedules.targets import DEFAULT
from tests.cuda.emulation import emulated
from tests.fuzz.dividing import divided
from tests.fuzz.oracle import Oracle
from tests.schedules.picking import at_random, interpreted, steps_run, unpruned
from tests.schedules.running import spaces_of

BACKENDS = ("auto", "triton", "cuda")
DIVIDED_SHARE, UNPRUNED_SHARE, MOST_DRAWS, MOST_STEPS = 0.5, 0.3, 8, 150


def _require(complaint, form):
    assert complaint is None, f"{form}: {complaint}"


def check_off_gpu(program, emulate=False):
    """The algebra's evaluator, then the tile evaluator and the generated Triton, each on a schedule of its own.

    If it is to `emulate`, the CUDA generator takes Triton's place, and its code runs on emulated hardware.
    """
    oracle, chance = Oracle(program), random.Random(f"{program.seed}{program.source}")
    traced = trace(program.function(), program.arguments(), program.dynamic, strict=True)
    dividing = random.Random(program.seed)  # apart, so that a program that once failed keeps its schedules
    backend = "cuda" if emulate else "triton"

    def require(form, outputs, rounded=True):
        results = [outputs[leaf.position] if isinstance(leaf, Returned) else leaf.value for leaf in traced.result]
        _require(oracle.complaint(results, rounded), form)

    for algebra, arguments in zip(traced.programs, traced.arguments, strict=True):
        check(algebra)
        refuse_fallbacks(algebra)
        args = [argument.value for argument in arguments]
        require("the algebra", evaluate(algebra, args), rounded=False)
        pieces = search(algebra, Setting(DEFAULT, backend))
        for form, load in (
            ("the tile evaluator", _evaluated),
            ("generated code", _generated),
        ):
            plans = {space: chance.choice(space.plans) for space in spaces_of(pieces)}
            if dividing.random() < DIVIDED_SHARE:
                plans = {space: divided(plan, backend, dividing) for space, plan in plans.items()}
            if chance.random() < UNPRUNED_SHARE:
                plans = {space: unpruned(plan, backend) for space, plan in plans.items()}
            schedule, decisions = _affordable(algebra, pieces, plans, chance)
            check_tile_program(schedule)
            chosen = "; ".join(f"{d.plan.name} {[(c.family, c.knobs) for c in d.choices]}" for d in decisions.values())
            require(f"{form} on {chosen}", load(schedule)(*args))


def _affordable(algebra, pieces, plans, chance):
    """A random schedule, drawn again if it has so many blocks and steps that a CPU would take seconds over it."""
    drawn = []
    while len(drawn) < MOST_DRAWS and (not drawn or steps_run(drawn[-1][0]) > MOST_STEPS):
        decisions = {space: at_random(plan, chance) for space, plan in plans.items()}
        drawn.append((link(algebra, pieces, decisions), decisions))
    return min(drawn, key=lambda pair: steps_run(pair[0]))


def _evaluated(schedule):
    return lambda *args: tile_evaluate.run(schedule, args)


def _generated(schedule):
    if all(kernel.backend == "triton" for kernel in schedule.kernels):
        return interpreted(schedule)
    try:
        return emulated(schedule)
    except Unsupported:  # the CUDA generator may turn a choice down, and the tuner then takes the next
        return _evaluated(schedule)


def check_compiled(program, backend, device="cuda"):
    """The public entry, with the cost model's picks."""
    options = {"backend": backend, "dynamic": program.dynamic, "interpret": device == "cpu"}
    compiled = nautilus.compile(program.function(device), effort="none", strict=True, **options)
    _require(Oracle(program).complaint(compiled(*program.arguments(device))), f"backend={backend}")
    torch._dynamo.reset()
