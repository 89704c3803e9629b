"""What the algebra looks like, and that it means what eager means."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.accuracy import judge, widened
from benchmarks.suite import WORKLOADS
from nautilus.frontend import Returned, trace
from nautilus.ir.algebra import Call, Definition, View, check
from nautilus.ir.build import Rewriter, cast
from nautilus.ir.evaluate import evaluate
from nautilus.ir.expr import Load, Reduce, is_map, walk
from tests.frontend.lifting import Evaluated, assert_lifts, observed
from tests.workloads import SMALL_INPUTS, small

INF = math.inf


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def lifted(function, *args):
    (program,) = trace(function, args).programs
    check(program)
    return program


def inlined(function, *args):
    """The last definition in terms of the inputs alone."""
    steps = [step for step in lifted(function, *args).steps if isinstance(step, Definition)]
    definitions = {step.tensor: step for step in steps}

    def expand(node):
        load = node.args[0] if is_map(node, "cast") else node
        if isinstance(load, Load) and load.tensor in definitions:
            return cast(inline(definitions[load.tensor].at(load.args)), node.dtype)
        return None

    inline = Rewriter(expand)
    return inline(steps[-1].body)


def roundings(term):
    return [node for node in walk(term) if is_map(node, "cast") and node.dtype == torch.bfloat16]


@pytest.mark.parametrize("name", SMALL_INPUTS)
def test_benchmark_functions_lift_whole_and_are_as_exact_as_eager(name):
    function, args = small(name)
    traced = trace(function, args, strict=True)
    (program,) = traced.programs
    check(program)
    assert not any(isinstance(step, Call) for step in program.steps)
    got = evaluate(program, [argument.value for argument in traced.arguments[0]], wide=False)
    exact_args, ranked = [widened(arg) for arg in args], WORKLOADS[name].ranked
    assert judge(got, function(*args), function(*exact_args), ranked and ranked(*exact_args))["right"]


def test_every_spelling_of_a_product_is_one_term():
    spellings = [
        lambda a, b: a @ b,
        lambda a, b: torch.einsum("bik,bkj->bij", a, b),
        lambda a, b: (a[..., None] * b[:, None]).sum(2),
    ]
    (term,) = {inlined(spelling, meta(2, 3, 4), meta(2, 4, 5)) for spelling in spellings}
    assert isinstance(term, Reduce) and term.operands == torch.bfloat16


def test_softmax_is_what_a_person_writes():
    def by_hand(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    x = meta(3, 9, dtype=torch.float32)
    assert inlined(by_hand, x) is inlined(lambda x: x.softmax(-1), x)


def test_sdpa_is_the_handwritten_loop_with_a_finish():
    args = meta(2, 3, 5, 16), meta(2, 3, 7, 16), meta(2, 3, 7, 16)
    loop = inlined(lambda q, k, v: ((q @ k.mT).float() * 0.25).softmax(-1).to(v.dtype) @ v, *args)
    finish = inlined(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *args)
    assert is_map(finish, "where") and finish.args[2] is loop


def test_only_the_users_casts_round():
    x = meta(4, 8)
    assert len(roundings(inlined(lambda x: (x.float() * 3).bfloat16() + 1, x))) == 1
    for function in (lambda x: F.rms_norm(x, [8]), lambda x: F.softplus(x) * 2, lambda x: F.group_norm(x, 2)):
        assert not roundings(inlined(function, x))


def test_names_and_origins_are_the_users():
    def layer(x, pair, lambda_):
        hidden = x @ pair[0]
        return {"out": hidden.relu() * lambda_ + pair[1]}

    traced = trace(layer, (meta(2, 4), (meta(4, 3), meta(3)), meta(3)))
    (program,) = traced.programs
    assert {tensor.name for tensor in program.inputs} == {"x", "pair_0", "pair_1", "lambda_"}
    assert {argument.source for argument in traced.arguments[0]} == {"x", "pair[0]", "pair[1]", "lambda_"}
    assert traced.result == {"out": Returned(0)}
    first = program.steps[0]
    assert (first.tensor.name, first.origin.operator) == ("hidden", "aten.mm")
    assert first.origin.line.startswith(__file__) and first.origin.line.endswith("hidden = x @ pair[0]")


def test_a_module_is_traced_for_inference_with_its_state_named():
    traced = trace(torch.nn.Sequential(torch.nn.Linear(4, 3)), (torch.ones(2, 4),))
    assert {argument.source for argument in traced.arguments[0]} == {"input", "self.0.weight", "self.0.bias"}
    assert len(traced.programs[0].outputs) == 1 and not traced.backward


def test_gradients_are_traced_on_meta_tensors():
    args = meta(4, 9).requires_grad_(), meta(4, dtype=torch.int64)
    (backward,) = trace(lambda x, labels: F.cross_entropy(x, labels), args).backward
    assert backward.outputs[0].shape == (4, 9)
    assert all(isinstance(step, Definition) for step in backward.steps)


def test_tracing_changes_nothing():
    def noisy(x):
        x.add_(torch.rand(3))
        return x * 2 if x.sum() > 0 else x

    x, state = torch.ones(3), torch.get_rng_state()
    traced = trace(noisy, (x,))
    assert len(traced.programs) == 2 and "x.sum() > 0" in traced.breaks[0].line
    assert x.tolist() == [1, 1, 1] and torch.equal(state, torch.get_rng_state())


def test_a_break_before_any_operator_is_reported_however_often_it_is_traced():
    def chatty(x):
        print(end="")
        return x * 2

    for _ in range(torch._dynamo.config.recompile_limit + 1):
        traced = trace(chatty, (meta(3),))
        assert (len(traced.programs), len(traced.breaks)) == (1, 1)


def test_rms_norm_has_eagers_default_epsilon():
    assert_lifts(lambda x: F.rms_norm(x, [8]), (torch.randn(3, 8) / 1000).bfloat16())


VIEWS = {
    "reshape across a transpose": lambda x: x.transpose(0, 2).reshape(8, 15) + 1,
    "steps and negative bounds": lambda x: x[-3:, 1::2, :-1].flip(1) * x[-1, 0, 2],
    "unfold and diagonal": lambda x: x.unfold(2, 3, 2).diagonal(1, 0, 1).sum(-1),
    "split and cat": lambda x: torch.cat(x.split([1, 3, 2], -1)[::-1], -1),
    "roll, repeat and pad": lambda x: F.pad(x.roll((1, -2), (0, 2)).repeat(1, 2, 1), (2, -1, 0, 3), value=1.5),
    "views as results": lambda x: ((y := x * 2).mT, y[1:, 2], y, y.detach(), x[0]),
    "a view into a call": lambda x: F.conv1d((x + 1).mT[1:], x[:2, :3].mT),
    "writes through views": lambda x: (y := x.clone(), y[1:, ::2].mul_(2), y.mT[0].zero_(), y.view(-1)[3:9].add_(1))[0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    x = torch.randn(4, 5, 6, requires_grad=name != "unfold and diagonal")
    assert_lifts(VIEWS[name], x)


def test_views_vanish_unless_they_are_results_and_layouts_are_eagers():
    x = torch.randn(4, 5, 6).permute(2, 0, 1)
    assert [type(step) for step in lifted(lambda x: x.mT[1:, None].exp(), x).steps] == [Definition]
    assert [type(step) for step in lifted(lambda x: x.exp()[1:], x).steps] == [Definition, View]
    assert Evaluated(torch.exp)(x).stride() == x.exp().stride()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": torch.arange(35).view(5, 7) % 9 > 6, "enable_gqa": True, "scale": 0.7},
        {"attn_mask": torch.randn(4, 5, 7).index_fill(1, torch.tensor(2), -INF), "enable_gqa": True},
    ],
    ids=["causal", "boolean mask with a hidden row", "bias with a hidden row"],
)
def test_sdpa(options, grad):
    q, k, v = (
        torch.randn(2, n, heads, 8).transpose(1, 2).requires_grad_(grad) for n, heads in [(5, 4), (7, 2), (7, 2)]
    )
    assert_lifts(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), q, k, v)


def test_sdpa_with_dropout_draws_only_a_seed_from_pytorch():
    q, v = torch.zeros(1, 1, 40, 8), torch.eye(40)[None, None]
    attend = Evaluated(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    assert (attend(q, v) * 40).round().unique().tolist() == [0, 2]
    assert [(call.writes[0].shape, call.reason) for call in attend.calls] == [((), None)]


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_attention_inside_multihead_attention_is_lifted(need_weights):
    layer, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8, requires_grad=True)
    assert_lifts(lambda x: layer(x, x, x, need_weights=need_weights)[0], x)


def test_a_graph_can_be_retained_after_one_that_was_not():
    lifted, x = Evaluated(lambda x: (x.exp() @ x).sin().sum()), torch.ones(3, 3, requires_grad=True)
    (first,) = torch.autograd.grad(lifted(x), x)
    assert torch.equal(first, *torch.autograd.grad(lifted(x), x, retain_graph=True))


def test_checkpointed_blocks_are_lifted():
    def block(x):
        return F.scaled_dot_product_attention(x, x, F.rms_norm(x, [4]))

    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    assert_lifts(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), x)


def test_autocast():
    def block(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            h = F.linear(F.rms_norm(x, [8]), w)
            return F.scaled_dot_product_attention(h, x, x), h

    x, w = torch.randn(1, 2, 5, 8, requires_grad=True), (torch.randn(8, 8) / 3).requires_grad_()
    assert_lifts(block, x, w, rtol=5e-2, atol=5e-2)


def test_scalars_are_compared_and_promoted_as_in_eager():
    def mixed(x, n):
        return (
            x == 0.1,
            x > 0.3,
            n < 300,
            n + n,
            n * 0.5,
            n // -3,
            x.masked_fill(n > 0, 0.1).float(),
            n**3,
            x.clamp(0.2),
        )

    x, n = torch.tensor([0.1, 0.3, 0.7]).bfloat16(), torch.tensor([200, 0, 43], dtype=torch.uint8)
    assert_lifts(mixed, x, n, rtol=0, atol=0)


def test_infinite_rows():
    x = torch.tensor([[-INF, -INF], [INF, 1.0], [-INF, 2.0], [math.nan, INF]])
    assert_lifts(lambda x: (x.logsumexp(-1), x.softmax(-1), x.max(-1), x.relu(), x.sign()), x)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, at: x[at], -4, -5),
        (lambda x, at: x[:1][at], -1, 1),
        (lambda x, at: F.embedding(at, x), 3, -1),
        (lambda x, at: F.cross_entropy(x[:1], at, reduction="sum"), -100, 3),
        (lambda x, at: x.index_put((at,), x[0]), -1, 4),
    ],
)
def test_an_index_out_of_range_fails(function, good, bad):
    x = torch.randn(4, 3)
    compiled = assert_lifts(function, x, torch.tensor([good]))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([bad]))


def test_what_cannot_be_lifted_is_a_call_with_a_reason():
    def function(x):
        values, _ = (x * 2).view(3, 4, 2).mode()
        long = x.repeat(1, 16)[None]  # A short convolution would be lifted.
        return torch.fft.rfft(values).abs() + F.conv1d(long, long)[0].sum()

    calls = assert_lifts(function, torch.randn(3, 8), fallbacks=["aten.mode", "aten._fft_r2c", "aten.abs"]).calls
    assert "(x * 2).view(3, 4, 2).mode()" in calls[0].origin.line
    assert [call.reason for call in calls if call.origin.operator == "aten.convolution"] == [None]


@pytest.mark.parametrize("grad", [False, True])
def test_a_call_that_checks_its_result_passes_through(grad):
    def function(x):
        return torch.linalg.inv(x + 4 * torch.eye(3)) * 2

    x = torch.rand(3, 3, requires_grad=grad)
    torch.testing.assert_close(observed(Evaluated(function), [x]), observed(function, [x]))


def test_constants_custom_operators_and_control_flow_pass_through():
    @torch.library.custom_op("nautilus_test::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    def function(x):
        y = x * torch.tensor([1.0, 2.0, 3.0]) + torch.tensor([float(n) for n in range(21)]).view(7, 3)
        bump(y)
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))

    x = torch.randn(7, 3)
    torch.testing.assert_close(Evaluated(function)(x), function(x))


def test_host_values_are_computed_in_the_kernels_that_use_them():
    def function(x, scale):
        return x * (scale * 2).sqrt() + torch.arange(4).to(x.device)

    program = lifted(function, meta(4, dtype=torch.float32), torch.tensor(8.0))
    assert all(isinstance(step, Definition) and not step.tensor.on_host for step in program.steps)
    values = {"x": torch.ones(4), "scale": torch.tensor(8.0)}
    assert evaluate(program, [values[tensor.name] for tensor in program.inputs])[0].tolist() == [4, 5, 6, 7]


def test_random_operators_draw_what_eager_draws():
    def noisy(x):
        return x + torch.empty_like(x).uniform_() + torch.randn_like(x) - torch.randn_like(x)

    fallbacks = ["aten.uniform", "aten.randn_like", "aten.randn_like"]
    assert_lifts(noisy, torch.randn(4, 5, requires_grad=True), fallbacks=fallbacks)
