"""Updates in place that need each other's old values."""

import pytest
import torch

from benchmarks.workload import Draw
from tests.cuda.emulation import emulated
from tests.schedules.picking import interpreted
from tests.schedules.running import best_schedule


def adam(p, m, v, g):
    m.lerp_(g, 0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    p.addcdiv_(m, v.sqrt() + 1e-8, value=-0.1)


def needs_a_neighbour(p, m, v, g):
    p += m.roll(1, 1)
    m *= g
    v -= m.T


def in_a_circle(p, m, v, g):
    kept = p * g
    p.copy_(m + 1)
    m.copy_(v * 2)
    v.copy_(kept)


@pytest.mark.parametrize(("backend", "load"), [("triton", interpreted), ("cuda", emulated)])
@pytest.mark.parametrize("fn", [adam, needs_a_neighbour, in_a_circle])
def test_each_reads_the_old_values(fn, backend, load):
    ours, eager = ({name: Draw("cpu", n).uniform(37, 37) for n, name in enumerate("pmvg")} for _ in range(2))
    schedule = best_schedule(fn, *ours.values(), backend=backend)
    load(schedule)(*(ours[value.name] for value in schedule.inputs))
    fn(**eager)
    torch.testing.assert_close(ours, eager)
    assert (len(schedule.kernels) == 1) == (fn is adam)
