"""Inputs for hard cases, and the numerics contract as an assertion."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nautilus
from benchmarks.accuracy import judge
from nautilus.ir.link import link
from nautilus.schedules.stage import SHORTEST_LOOP
from tests.schedules.picking import interpreted, looping, loops, steps_run, unpruned
from tests.schedules.running import searched, spaces_of

# In bfloat16 the kernels around matrix products go to the CUDA generator.
in_both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
MOST_STEPS = 400  # the interpreter takes a millisecond or two for each


class Draw:
    """The same numbers on every device."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(3)

    def normal(self, *shape, mean=0.0, scale=1.0):
        return (mean + scale * torch.randn(shape, generator=self.generator)).to(self.device, self.dtype)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def mask(self, share, *shape):
        return (torch.rand(shape, generator=self.generator) < share).to(self.device)

    def listed(self, values):
        return torch.tensor(values, device=self.device, dtype=self.dtype)

    def attention(self, queries, keys, width=32):
        return [self.normal(length, width) for length in (queries, keys, keys)]


def positions(scores):
    """The row and the column of each score."""
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None], columns


def assert_meets_contract(got, eager, exact, sums, label=""):
    """Out of `sums`, NaN and infinity may stand for each other."""
    for place, (ours, theirs, truth) in enumerate(zip(*map(tree_leaves, (got, eager, exact)), strict=True)):
        where = f"{label} result {place}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs), where
            continue
        finite = theirs.isfinite()
        assert torch.equal(ours.isfinite(), finite), f"{where} is not finite just where eager is"
        if not sums:
            torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
        ours, theirs, truth = (torch.where(finite & truth.isfinite(), x, 0) for x in (ours, theirs, truth))
        verdict = judge(ours, theirs, truth.double()) if truth.any() else {"right": not ours.any()}
        assert verdict["right"], f"{where}: {verdict}"


class Machine:
    """The interpreter, or the GPU with one of the back ends."""

    def __init__(self, name):
        self.device = "cpu" if name == "interpreter" else "cuda"
        self.options = {"interpret": True} if name == "interpreter" else {"backend": name, "effort": "none"}

    def compile(self, fn, **options):
        return nautilus.compile(fn, strict=True, **self.options, **options)

    def results(self, fn, args):
        """The cost model's pick and, off the GPU, a schedule that loops and one that splits. Float32 suffices there."""
        yield "the first pick", self.compile(fn)(*args)
        short = all(size <= SHORTEST_LOOP for arg in args for size in arg.shape)
        if self.device == "cuda" or short or any(arg.dtype == torch.bfloat16 for arg in args):
            return
        program, pieces = searched(fn, args)
        plans = {space: unpruned(space.plans[0]) for space in spaces_of(pieces)}
        by_name = dict(zip(fn.__code__.co_varnames, args, strict=False))
        for split in (False, True):
            decisions = {space: looping(plan, split) for space, plan in plans.items()}
            choices = [choice for decision in decisions.values() for choice in decision.choices]
            schedule = link(program, pieces, decisions)
            if any(loops(choice, split) for choice in choices) and steps_run(schedule) <= MOST_STEPS:
                yield str(choices), interpreted(schedule)(*(by_name[value.name] for value in program.inputs))

    def check(self, fn, *args, sums=False):
        eager, exact = fn(*args), fn(*(x.double() if x.is_floating_point() else x for x in args))
        for label, got in self.results(fn, args):
            assert_meets_contract(got, eager, exact, sums, label)
