"""The ways in from Python, end to end in Triton's interpreter."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

import nautilus
from nautilus import NautilusError
from tests.frontend.lifting import copied, observed

INTERPRETED = {"interpret": True, "strict": True}


def doubled(x):
    return x * 2


def broken(x):
    y = x + 1
    return y * 2 if y.sum() > 0 else y


def test_importing_the_package_loads_no_stage():
    code = "import sys, nautilus; nautilus.NautilusError; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_decorator_serves_functions_and_methods():
    @nautilus.compile(**INTERPRETED)
    def scaled(x, *, by=2):
        """Scale."""
        return x * by

    class Shifter:
        shift = 3

        @nautilus.compile(**INTERPRETED)
        def shifted(self, x):
            return x + self.shift

    x = torch.arange(4.0)
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scale.")
    assert torch.equal(scaled(x, by=5), x * 5) and torch.equal(Shifter().shifted(x), x + 3)
    assert torch.equal(nautilus.compile(lambda x: scaled(x) + 1, **INTERPRETED)(x), x * 2 + 1)


def test_a_compiled_module_trains_the_originals_parameters():
    layer, x = torch.nn.Linear(5, 3), torch.randn(4, 5)
    compiled = nautilus.compile(layer, **INTERPRETED)
    assert list(compiled.parameters()) == list(layer.parameters())
    ours, theirs = (torch.autograd.grad(f(x).square().sum(), list(layer.parameters())) for f in (compiled, layer))
    torch.testing.assert_close(ours, theirs)


def test_gradients_of_cross_entropy_with_ignored_labels():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    args = torch.randn(4, 11, requires_grad=True), torch.tensor([3, -100, 0, 10])
    ours, theirs = (observed(f, copied(args)) for f in (nautilus.compile(loss, **INTERPRETED), loss))
    torch.testing.assert_close(ours, theirs)


def test_the_backend_serves_changing_sizes_and_writes_once():
    def step(cache, new, at):
        cache[at] += new
        return cache.softmax(0)

    compiled = torch.compile(step, backend="nautilus", options=INTERPRETED)
    for length in (5, 7, 8):
        args = torch.arange(length * 3.0).view(length, 3), torch.ones(1, 3), torch.tensor([length - 2])
        torch.testing.assert_close(observed(compiled, copied(args)), observed(step, copied(args)))


def test_compiling_draws_no_random_numbers():
    state = torch.get_rng_state()
    nautilus.compile(doubled, **INTERPRETED)(torch.ones(3))
    assert torch.equal(state, torch.get_rng_state())


def test_cpu_tensors_run_in_pytorch_with_one_warning():
    compiled = nautilus.compile(broken)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.ones(n)).tolist() for n in (1, 2)] == [[4], [4, 4]]
    assert sum("runs in PyTorch" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("way", ["decorator", "backend"])
@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (doubled, {"strict": True}, "tensors are on cpu"),
        (broken, INTERPRETED, "graph"),
        (lambda x: x.mode(), INTERPRETED, "aten.mode"),
        (doubled, {"effort": "most"}, "effort='most'"),
        (doubled, {"speed": 1}, "unknown option 'speed'"),
    ],
)
def test_our_errors_arrive_unwrapped(way, function, options, message):
    with pytest.raises(NautilusError, match=message):
        if way == "decorator":
            nautilus.compile(function, **options)(torch.ones(3))
        else:
            torch.compile(function, backend="nautilus", options=options)(torch.ones(3))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "args", [(torch.ones(2, 3), torch.ones(4, 5)), (torch.ones(2, 3), torch.ones(3, 5).double()), (torch.ones(2), None)]
)
def test_a_wrong_call_raises_what_eager_raises(args, strict):
    def product(a, b):
        return a @ b

    with pytest.raises((RuntimeError, TypeError)) as eager:
        product(*args)
    compiled = nautilus.compile(product, interpret=True, strict=strict)
    with pytest.raises(eager.type) as ours:
        compiled(*args)
    assert (ours.type, str(ours.value)) == (eager.type, str(eager.value))


def test_a_wrong_call_does_not_turn_compilation_off():
    compiled = nautilus.compile(lambda a, b: a + b)
    with pytest.raises(RuntimeError, match="must match"):
        compiled(torch.ones(2), torch.ones(3))
    with pytest.warns(UserWarning, match="interpret=True"):  # which only the backend says
        compiled(torch.ones(2), torch.ones(2))


@torch._dynamo.config.patch(recompile_limit=2)
def test_the_recompile_limit_is_never_silent():
    lenient, strict = (nautilus.compile(doubled, interpret=True, strict=strict) for strict in (False, True))
    for compiled in (lenient, strict):
        compiled(torch.ones(3))
        with pytest.warns(UserWarning, match="Dynamo's limit"):
            compiled(torch.ones(3).double())
    assert lenient(torch.ones(3).long()).tolist() == [2, 2, 2]
    with pytest.raises(NautilusError, match="Dynamo's limit"):
        strict(torch.ones(3).long())


def test_explain_needs_no_data_and_reports_fallbacks_with_their_lines():
    x = torch.empty(64, 64, device="meta")
    report = nautilus.explain(lambda x: x.softmax(-1).mode().values, x, target="sm_80")
    assert (report.target, len(report.kernels)) == ("sm_80", 1)
    assert [(f.operator, ".mode()" in f.line) for f in report.fallbacks] == [("aten.mode", True)]
    assert [f.operator for f in nautilus.explain(broken, torch.ones(3)).fallbacks] == ["graph break"]
    with pytest.raises(NautilusError, match="sm_90a"):
        nautilus.explain(doubled, x, target="volta")


@pytest.mark.gpu
def test_host_numbers_constants_and_autocast_on_a_gpu():
    def function(q, scale, factor):
        with torch.autocast("cuda", torch.bfloat16):
            out = F.scaled_dot_product_attention(F.rms_norm(q, [64]), q, q, is_causal=True)
        return out * scale * factor + torch.tensor([1.0], device=q.device)

    compiled = nautilus.compile(function, strict=True, effort="none")
    for factor in (0.5, 0.25, 0.125):
        args = torch.randn(1, 2, 70, 64, device="cuda", requires_grad=True), torch.tensor(0.5), factor
        ours, theirs = (observed(f, copied(args)) for f in (compiled, function))
        torch.testing.assert_close(ours, theirs, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("module", [__name__, "<run_path>"])
def test_a_function_whose_globals_are_no_modules_reads_its_own(module):
    scope = {"__name__": module, "INTERPRETED": 3}
    exec("def scaled(x): return x * INTERPRETED", scope)
    assert nautilus.compile(scope["scaled"], **INTERPRETED)(torch.ones(2)).tolist() == [3, 3]
