"""Scans, the linear recurrence, sorting and top-k, against eager."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from benchmarks import suite
from benchmarks.workload import Draw
from examples.nearest_neighbours import nearest_neighbours
from examples.selective_scan import selective_scan
from nautilus import codegen, runtime
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.ir.tile import Loop
from tests.cuda.emulation import emulated
from tests.schedules.picking import interpreted, unpruned
from tests.schedules.running import best_schedule, run, searched, spaces_of

NAN, INF = float("nan"), float("inf")


def _special(d, *shape):
    x = (d.integers(40, *shape) - 20).float()
    x[0, 5], x[0, 70], x[1, 9], x[1, 80], x[2, :90] = NAN, NAN, INF, -0.0, -INF
    return x


def _mamba(d):
    x, step = d.normal(2, 150, 5).float(), d.uniform(2, 150, 5)
    return x, step, -d.uniform(5, 4), d.normal(2, 150, 4).float(), d.normal(2, 150, 4).float()


def _wide_mamba(d):
    return d.normal(1, 70, 3).float(), d.uniform(1, 70, 3), -d.uniform(3, 16), *(d.uniform(1, 70, 16) for _ in range(2))


def _first_decay_infinite(d):
    decay = d.uniform(3, 150)
    decay[:, 0] = INF
    return decay, d.uniform(3, 150)


SCANS = {
    "sum": (lambda x: x.cumsum(-1), lambda d: (d.uniform(3, 150),)),
    "down_columns": (lambda x: (x * 2).cumsum(0).sqrt(), lambda d: (d.uniform(150, 6),)),
    "counts": (lambda x: (x > 0.5).cumsum(1), lambda d: (d.uniform(3, 150),)),
    "extremes": (lambda x: (*x.cummax(1), *x.cummin(1)), lambda d: (_special(d, 4, 150),)),
    "logarithmic": (lambda x: x.logcumsumexp(1), lambda d: (_special(d, 4, 150)[2:] * 9,)),
    "from_the_end": (lambda x: x.flip(1).cumsum(1).flip(1) - x, lambda d: (d.uniform(3, 150),)),
    "exclusive": (lambda x: F.pad(x.cumprod(1)[:, :-2], (2, 0), value=1) * x, lambda d: (d.uniform(3, 150) + 0.5,)),
    "state_before": (lambda a, x: F.pad(nautilus.recurrence(a, x), (1, -1)), _first_decay_infinite),
    "both_ways": (lambda x: (x.cumsum(0).cumsum(1), x.cumprod(1)), lambda d: (d.uniform(70, 90),)),
    "normalised": (lambda x: x.softmax(-1).cumsum(-1), lambda d: (d.uniform(3, 150),)),
    "under_a_product": (lambda x, w: x.cumsum(0) @ w, lambda d: (d.uniform(70, 90), d.uniform(90, 20))),
    "composite": (suite.composite, lambda d: (d.uniform(5, 152) / 10, d.uniform(5, 152, 3))),
    "recurrence": (selective_scan, _mamba),
    "wide_state": (selective_scan, _wide_mamba),
}
SORTS = {
    "sort": (lambda x: (*x.sort(dim=1, stable=True),), lambda d: (_special(d, 4, 150),)),
    "falling": (lambda x: (*x.sort(dim=0, descending=True, stable=True),), lambda d: (_special(d, 4, 99).T.half(),)),
    "bytes": (lambda x: x.argsort(dim=1, stable=True), lambda d: (d.integers(256, 3, 70, dtype=torch.uint8),)),
    "top": (lambda x: (*x.topk(5),), lambda d: (d.uniform(3, 300),)),
    "the_best": (lambda x: (*x.topk(1, largest=False),), lambda d: (d.uniform(3, 300),)),
    "routing": (lambda x: x.softmax(-1).topk(3).values.softmax(-1), lambda d: (d.uniform(9, 70),)),
    "nucleus": (lambda x: x.sort(descending=True).values.cumsum(-1), lambda d: (d.uniform(3, 70),)),
    "in_chunks": (lambda x: (*x.topk(7),), lambda d: (d.uniform(1, 9001),)),
    "median": (lambda x: (*x.median(1),), lambda d: (d.uniform(4, 150).where(d.uniform(4, 150) > 0.004, NAN),)),
    "kth": (lambda x: (*x.kthvalue(5, 0, keepdim=True),), lambda d: (d.uniform(70, 3),)),
    "neighbours": (nearest_neighbours, lambda d: (d.uniform(20, 16), d.uniform(150, 16))),
}


def _schedule(fn, args, backend, looping):
    """With the shortest loops that there are, or else with the fewest."""
    program, pieces = searched(fn, args, backend)

    def choose(stage):
        def order(choice):
            loops = choice.family.count("loop") + choice.family.count("sweep")
            tile = max((size for knob, size in choice.knobs.items() if knob[0] in "ij"), default=1)
            rows = min((size for knob, size in choice.knobs.items() if knob[0] in "ij"), default=1)
            return not choice.family.startswith(backend), bool(loops) != looping, tile > 64, -rows, -tile

        return min(stage.choices, key=order)

    plans = {space: unpruned(space.plans[0], backend) for space in spaces_of(pieces)}
    return link(program, pieces, {s: Decision(plan, tuple(map(choose, plan.stages))) for s, plan in plans.items()})


def _check(name, backend, looping, device, load):
    fn, inputs = (SCANS | SORTS)[name]
    args = inputs(Draw(device, 0))
    schedule = _schedule(fn, args, backend, looping)
    assert any(kernel.backend == backend for kernel in schedule.kernels)
    assert not any(getattr(step, "reason", None) for step in schedule.steps)
    by_name = dict(zip(fn.__code__.co_varnames, args, strict=False))
    got, expected = load(schedule)(*(by_name[value.name] for value in schedule.inputs)), fn(*args)
    expected = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if name in SORTS:
        assert torch.equal(got[0].signbit() & (got[0] == 0), expected[0].signbit() & (expected[0] == 0))
    return schedule


@pytest.mark.parametrize("looping", [False, True])
@pytest.mark.parametrize("name", SCANS | SORTS)
def test_in_the_interpreter(name, looping):
    schedule = _check(name, "triton", looping, "cpu", interpreted)
    if looping and name in ("sum", "composite", "recurrence", "top", "neighbours"):
        assert any(isinstance(statement, Loop) for statement in schedule.kernels[-1].body)


@pytest.mark.parametrize(("name", "looping"), [("composite", False), ("wide_state", True), ("extremes", True)])
def test_on_emulated_hardware(name, looping):
    _check(name, "cuda", looping, "cpu", emulated)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "backend"), [*((n, "triton") for n in SCANS | SORTS), *((n, "cuda") for n in SCANS)])
def test_on_the_gpu(name, backend):
    _check(name, backend, True, "cuda", lambda schedule: runtime.load(codegen.module_source(schedule), schedule.name))


@pytest.mark.parametrize("name", ["from_the_end", "exclusive", "state_before"])
def test_a_scan_that_is_read_backwards_or_late_is_not_stored(name):
    fn, inputs = SCANS[name]
    assert len(best_schedule(fn, *inputs(Draw("meta", 0))).kernels) == 1


@pytest.mark.parametrize(("shape", "dim"), [((2, 36000), 1), ((32771, 2), 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_few_long_rows_are_scanned_in_chunks(shape, dim, dtype):
    def fn(x):
        return x.cumsum(dim)

    x = Draw("cpu", 0).integers(100, *shape).to(dtype)
    schedule = best_schedule(fn, x)
    assert not any(getattr(step, "reason", None) for step in schedule.steps)
    assert torch.equal(run(schedule, fn, [x])[0], fn(x))


def test_the_expanded_state_is_never_stored():
    d = Draw("meta", 0)
    args = d.normal(8, 4096, 2048), d.normal(8, 4096, 2048), d.uniform(2048, 16), *(d.normal(8, 4096, 16) for _ in "bc")
    schedule = best_schedule(selective_scan, *args, backend="auto")
    assert (len(schedule.kernels), codegen.scratch_bytes(schedule)) == (1, 0)


def test_the_recurrence_and_its_gradients_follow_the_loop():
    def looped(decay, inflow):
        states = [inflow[:, 0]]
        for t in range(1, inflow.shape[1]):
            states.append(decay[:, t] * states[-1] + inflow[:, t])
        return torch.stack(states, 1)

    def helper(decay, inflow):
        return nautilus.recurrence(decay, inflow, dim=1)

    args, upstream = (
        (torch.rand(2, 11, 1, requires_grad=True), torch.randn(2, 11, 3, requires_grad=True)),
        torch.randn(2, 11, 3),
    )
    compiled = nautilus.compile(helper, interpret=True, strict=True)
    expected, *others = (
        (out := fn(*args), *torch.autograd.grad(out, args, upstream)) for fn in (looped, helper, compiled)
    )
    for got in others:
        torch.testing.assert_close(got, expected)
    with pytest.raises(nautilus.NautilusError, match="dimension 3"):
        nautilus.recurrence(*args, dim=3)


def test_gradients_pass_through_scans_and_selections():
    def fn(x):
        return x.cumsum(1).topk(3).values.square().sum(1) + x.logcumsumexp(0).sum(1)

    x = torch.randn(6, 9, requires_grad=True)
    got, expected = (torch.autograd.grad(f(x).sum(), x) for f in (nautilus.compile(fn, interpret=True), fn))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_what_would_be_slow_stays_with_pytorch_and_says_why():
    (fallback,) = nautilus.explain(lambda x: x.cumsum(0), torch.empty(1 << 20, device="meta")).fallbacks
    assert "fewer than 128 rows" in fallback.reason
