import re
from functools import partial
from itertools import count

import pytest
import torch

from nautilus import codegen, pipeline, runtime
from nautilus.codegen.host_support import _allocator
from nautilus.errors import InternalError
from nautilus.ir import tile_evaluate
from nautilus.ir.evaluate import Memory
from nautilus.ir.printer import show_program
from nautilus.rewrites import variants
from nautilus.schedules.cuts import Cuts
from nautilus.schedules.stage import StageSearch
from nautilus.tuning import reference
from nautilus.tuning.builds import Builder
from nautilus.tuning.gate import Gate
from nautilus.tuning.inputs import arguments
from nautilus.tuning.pool import Inline
from nautilus.tuning.tensors import Poisoned, holds_poison
from nautilus.tuning.tuner import Control
from tests.tuning.machines import SETTING, Searched, Simulated, Unbuilt, warps_of, without_last_block
from tests.workloads import small


def gate_of(function, *args):
    searched = Searched(function, *args)
    region, memory = searched.spaces[0].program, Memory(searched.program.inputs, searched.args)
    return Gate(region, arguments(region, memory), "ieee", memory.device)


def into_empty(function):
    return lambda *args: [torch.empty_like(result := function(*args)).copy_(result)]


class Interpreting(Simulated):
    """Runs the generated Triton itself, after `fault` has changed it."""

    def __init__(self, fault):
        super().__init__(seconds_a_trial=1.5)
        self._fault = fault

    def load(self, program):
        source = self._fault(codegen.module_source(program, interpret=True), program)
        timed, real = super().load(program), runtime.load(source, program.name, interpret=True)
        return lambda *args: (real if self._spent is None else timed)(*args)


def adding_one(source):
    broken, count = re.subn(r"(tl\.store\([^,]+, )", r"\g<1>0.01 + 1.001 * ", source)
    assert count
    return broken


def test_a_broken_generator_is_caught_and_its_fastest_kernel_loses(rows):
    machine = Interpreting(lambda source, program: adding_one(source) if warps_of(program) == 4 else source)
    machine.seconds_a_trial = 0.4
    with pytest.warns(UserWarning, match="rows are wrong. This is a bug in Nautilus"):
        (decision,) = rows.tune(machine)
    assert decision.choices[0].knobs["warps"] != 4
    assert {trial.knobs["warps"] for trial in rows.record().trials if trial.outcome == "wrong"} == {4}


def test_if_every_candidate_is_wrong_none_is_used(rows):
    with pytest.warns(UserWarning, match="Nautilus dropped"), pytest.raises(InternalError, match="no candidate"):
        rows.tune(Simulated(sabotage=without_last_block))
    assert rows.record().plan is None


def test_plain_float32_products_win_if_all_in_parts_are_wrong(monkeypatch):
    def is_plain(program):
        return 'input_precision="ieee"' in codegen.module_source(program, interpret=True)

    monkeypatch.setattr(pipeline, "shared_pool", Inline)
    monkeypatch.setattr(pipeline, "Builder", partial(Builder, job=Unbuilt))
    searched = Searched(lambda a, b: (a @ b).relu(), torch.randn(128, 128), torch.randn(128, 128))
    machine = Simulated(sabotage=lambda program: program if is_plain(program) else without_last_block(program))
    with pytest.warns(UserWarning, match="Nautilus dropped"):
        compiled, _ = pipeline.tuned(searched.program, searched.setting, searched.args, machine, "quick", Control())
    assert is_plain(compiled.linked)


def test_near_ties_of_huge_scores_pass_in_float32_and_not_in_tf32(monkeypatch):
    def attention(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def in_tf32(*args):
        return attention(*((arg.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for arg in args))

    monkeypatch.setitem(reference.WORK, "cpu", reference.WORK["cuda"])
    torch.manual_seed(0)
    gate = gate_of(attention, *(torch.randn(300, length, 64) for length in (12, 40, 40)))
    assert gate.complaint(into_empty(attention)) is None
    assert "rows are wrong" in gate.complaint(into_empty(in_tf32))


def softmax(x):
    return x.softmax(-1)


def variance(x):
    return x.var(-1, correction=0)


@pytest.mark.parametrize(
    ("function", "faulty", "complaint"),
    [
        (softmax, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "on (huge|offset) inputs"),
        (softmax, lambda x: softmax(x).bfloat16().float(), "on fresh inputs"),
        (softmax, lambda x: softmax(x).index_fill(0, torch.tensor(5), 1 / 300), "1 of 6 sampled rows"),
        (variance, lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, "on offset inputs"),
    ],
    ids=["no maximum", "a narrow type", "one row", "cancellation"],
)
def test_a_subtle_fault_is_caught_where_eager_passes(function, faulty, complaint):
    gate = gate_of(function, torch.randn(6, 300))
    assert gate.complaint(into_empty(function)) is None
    assert re.search(complaint, gate.complaint(into_empty(faulty)))


def weighted(q, k, v, peak):
    """As in a backward pass, where the maximum is an input and the scale can wait until after the sum."""
    weights = torch.exp2((q @ k.mT).float() - peak).tril()
    return (weights * 0.01).to(v.dtype) @ v


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flushing_and_overflow_at_the_ends_of_the_range_are_no_fault(dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(32, 40, 4, dtype=dtype) for _ in range(3))
    searched = Searched(weighted, q, k, v, torch.randn(32, 40, 1))
    region, memory = searched.spaces[0].program, Memory(searched.program.inputs, searched.args)
    gate = Gate(region, arguments(region, memory), "ieee", memory.device)

    def kernel(diagonal, *args):
        q, k, v, peak = (args[[t.name for t in region.inputs].index(n)].float() for n in ("q", "k", "v", "peak"))
        weights = torch.exp2(q @ k.mT - peak).tril(diagonal)
        weights = torch.where(weights < 2.0**-126, 0, weights)
        before, after = (0.01, 1) if dtype == torch.float16 else (1, 0.01)
        return [((weights * before).to(dtype).float() @ v * after).to(dtype)]

    assert gate.complaint(partial(kernel, 0)) is None
    assert "on fresh inputs" in gate.complaint(partial(kernel, 1))


def test_one_unwritten_element_is_caught_even_outside_the_sample():
    def all_but_one(x):
        result = torch.empty_like(x)
        result[:400], result[401:], result[400, 1:] = x[:400] + 1, x[401:] + 1, x[400, 1:] + 1
        return [result]

    assert "never written" in gate_of(lambda x: x + 1, torch.randn(1000, 1000)).complaint(all_but_one)


def test_poison_reaches_what_modules_allocate_on_a_gpu(monkeypatch):
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with Poisoned():
        assert holds_poison(_allocator(torch.device("cpu", 0))((4,), (1,), torch.float32))


def test_a_remembered_result_is_caught():
    x = torch.randn(6, 300)
    assert "fresh" in gate_of(softmax, x).complaint(into_empty(lambda _: softmax(x)))


def test_integer_inputs_stay_the_callers():
    def pick(table, places):
        return table[places] * 2

    table, places, seen = torch.randn(9, 8), torch.randint(9, (5,)), []

    def spy(*args):
        seen.append(sorted(args, key=lambda arg: arg.is_floating_point()))
        return [pick(*seen[-1][::-1])]

    assert gate_of(pick, table, places).complaint(spy) is None
    assert len(seen) == 3
    assert all(torch.equal(given, places) and not torch.equal(drawn, table) for given, drawn in seen)


@pytest.mark.filterwarnings("error:Nautilus dropped")
@pytest.mark.parametrize("name", ["attn_vit", "cross_entropy", "sinkhorn_step", "nearest_centroid"])
def test_right_kernels_pass(name):
    function, args = small(name)
    assert all(decision.measured_us for decision in Searched(function, *args).tune(Simulated(seconds_a_trial=4)))


def test_a_result_that_changes_from_call_to_call_is_caught():
    gate, calls = gate_of(lambda x: x.sum(-1), torch.randn(5, 70)), count()
    assert gate.unsteadiness(lambda x: [x.sum(-1)]) is None
    assert gate.unsteadiness(lambda x: [x.sum(-1) * (1 + 1e-6 * next(calls))]) == "its results change from call to call"


def test_a_stage_may_store_elements_that_come_from_past_the_end_of_a_tensor():
    """The half of a rotation that is not selected reads them. Their values are open, and must raise no alarm."""

    def rotated(x, weight):
        y = x @ weight.T
        return torch.cat([-y[:, 16:], y[:, :16]], -1) + y

    searched = Searched(rotated, torch.randn(8, 80), torch.randn(32, 80))
    region, memory = searched.spaces[0].program, Memory(searched.program.inputs, searched.args)
    cuts = Cuts(region, variants([step.body for step in region.steps], region.bucket)[0][0])
    parts = [cuts.stages([cut])[0] for cut in cuts.candidates]
    assert sum("16, r0]" in show_program(part) for part in parts) == 2
    for part in parts:
        stage = StageSearch(part, SETTING).stage
        run = partial(tile_evaluate.run, stage.lower(stage.choices[0]))
        gate = Gate(part, arguments(part, memory), "ieee", memory.device)
        assert gate.complaint(lambda *args, run=run: run(args)) is None
