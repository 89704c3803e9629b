"""Runs the schedules of a function on the tile evaluator."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import judge, widened
from nautilus.frontend import trace
from nautilus.ir import tile_evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Decision, Setting, Site
from nautilus.ir.tile_check import check_tile_program
from nautilus.pipeline import search
from nautilus.schedules.targets import DEFAULT


def searched(fn, args, backend="triton", dynamic=None):
    (program,) = trace(fn, args, dynamic).programs
    return program, search(program, Setting(DEFAULT, backend))


def spaces_of(pieces):
    return list(dict.fromkeys(piece.space for piece in pieces if isinstance(piece, Site)))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype)


def regions(fn, *args):
    return [space.program for space in spaces_of(searched(fn, args)[1])]


def first_decision(space):
    plan = space.plans[0]
    return Decision(plan, tuple(stage.choices[0] for stage in plan.stages))


def best_schedule(fn, *args, backend="triton"):
    program, pieces = searched(fn, args, backend)
    return link(program, pieces, {space: first_decision(space) for space in spaces_of(pieces)})


def _with_most_steps(choices):
    """Short loop tiles make even a small input take several steps, edges and repairs."""

    def order(choice):
        loops = sum(size for knob, size in choice.knobs.items() if knob[0] == "j")
        rows = sum(size for knob, size in choice.knobs.items() if knob[0] == "i")
        return loops, -choice.knobs.get("peel", 0), -choice.knobs.get("skip", 0), choice.knobs.get("split", 0), -rows

    return min(choices, key=order)


def every_family(program, pieces):
    """One schedule for each family of each stage of each plan."""
    spaces = spaces_of(pieces)
    usual = {space: first_decision(space) for space in spaces}
    for space in spaces:
        for plan in space.plans:
            for place, stage in enumerate(plan.stages):
                for family in dict.fromkeys(choice.family for choice in stage.choices):
                    choices = [other.choices[0] for other in plan.stages]
                    choices[place] = _with_most_steps([c for c in stage.choices if c.family == family])
                    schedule = link(program, pieces, usual | {space: Decision(plan, tuple(choices))})
                    check_tile_program(schedule)
                    yield f"{plan.name}: {choices[place]}", schedule


def run(schedule, fn, args):
    """The schedule's outputs on the function's tensor arguments, which the lifted program takes by name."""
    names = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    by_name = dict(zip(names, args, strict=True))
    return tile_evaluate.run(schedule, [by_name[value.name] for value in schedule.inputs])


def verdict(ours, fn, args):
    """How `ours` stands against the numerics contract, where eager's `fn` gives the meaning."""
    return judge(ours(*args), fn(*args), fn(*map(widened, args)))


def assert_right(ours, fn, args):
    found = verdict(ours, fn, args)
    assert found["right"], found


def assert_every_family_matches(fn, *args, most=12, only="", **tolerances):
    expected = tree_leaves(fn(*args))
    tolerance = 2e-2 if expected[0].element_size() == 2 else 1e-4
    schedules = (pair for pair in every_family(*searched(fn, args)) if only in pair[0])
    for (label, schedule), _ in zip(schedules, range(most), strict=False):
        torch.testing.assert_close(
            list(run(schedule, fn, args)),
            expected,
            equal_nan=True,
            msg=lambda text, label=label: f"{label}\n{text}",
            **{"rtol": tolerance, "atol": tolerance} | tolerances,
        )
