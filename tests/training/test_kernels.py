"""Generated kernels for both passes: interpreted at small sizes, built at full size, and run on a GPU."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from benchmarks import suite
from benchmarks.workload import Draw
from examples import train_gpt2
from tests.frontend.lifting import Evaluated
from tests.training.gradients import assert_meets_contract, evaluating, with_gradients
from tests.training.test_algebra import meta
from tests.workloads import SMALL_INPUTS, small

INTERPRETED = ("attn_causal_gqa", "attn_sigmoid", "sinkhorn_points")


@pytest.mark.parametrize("name", SMALL_INPUTS)
def test_the_gradients_of_every_workload_meet_the_contract(name):
    """Interpreting all of them takes minutes, so the algebra's evaluator stands in for the kernels of most."""
    function, args = small(name)
    interpreted = name in INTERPRETED
    compiled = nautilus.compile(function, interpret=True, strict=True) if interpreted else Evaluated(function)
    assert_meets_contract(compiled, function, args)


def test_layer_norm_of_rows_with_a_large_mean():
    d, compiled = Draw("cpu", 0), nautilus.compile(suite.layer_norm, interpret=True, strict=True)
    assert_meets_contract(compiled, suite.layer_norm, (d.normal(70, 300) + 20, d.normal(300), d.normal(300)))


def test_float16_gradients_meet_the_contract_under_a_loss_scale():
    def scaled(q, k, v):
        return suite.causal_attention(q, k, v) * 1024

    args = [a.half() for a in suite.qkv(1, 1, 1, 70, 70, 16)(Draw("cpu", 0))]
    assert_meets_contract(nautilus.compile(scaled, interpret=True, strict=True), scaled, args)


def padded(q, k, v, real):
    """A finite fill, as many models have. A row with no real key then weighs all keys alike."""
    return suite.attend(suite.scores(q, k).masked_fill(~real, -1e9), v)


def hard_inputs(d, length, width, scale=1, key_mean=0, value_mean=0):
    q, k, v = suite.qkv(1, 2, 2, length, length, width)(d)
    real = d.uniform(length, length) > 0.2
    real[::7] = False
    return q * scale, k * scale + key_mean, v + value_mean, real


@pytest.fixture(scope="module")
def compiled_padded():
    return nautilus.compile(padded, interpret=True, strict=True)


@pytest.mark.parametrize("hard", [{"scale": 30}, {"key_mean": 20}, {"value_mean": 50}], ids=str)
def test_hard_inputs_and_rows_of_padding(hard, compiled_padded):
    assert_meets_contract(compiled_padded, padded, hard_inputs(Draw("cpu", 0), 70, 16, **hard))


def test_saturated_weights_leave_only_float32_noise_in_gradients_that_are_0(compiled_padded):
    args = hard_inputs(Draw("cpu", 0), 70, 16, scale=100)
    _, dq, dk, _ = with_gradients(compiled_padded, args)
    # Each is a sum of the scale, a key or query, and the difference of two equal sums of about 16 terms.
    assert max(dq.abs().max(), dk.abs().max()) < 16 * torch.finfo(torch.float32).eps * args[1].abs().max()


@pytest.mark.parametrize("length", [70, 330])
def test_keys_and_values_that_both_have_large_means(length):
    compiled = nautilus.compile(padded, interpret=True, strict=True)
    assert_meets_contract(compiled, padded, hard_inputs(Draw("cpu", 0), length, 16, key_mean=20, value_mean=50))


def test_saved_scores_agree_with_their_saved_maximum():
    """Scores this few are saved, in bfloat16. Against the maximum of the unrounded ones, weights would pass 1."""
    q, k, v = suite.qkv(1, 1, 1, 20, 20, 16)(Draw("cpu", 0))
    compiled = nautilus.compile(suite.attention, interpret=True, strict=True)
    assert_meets_contract(compiled, suite.attention, (q * 16, k * 16, v))


def test_a_chunked_loss_with_a_ragged_chunk(monkeypatch):
    monkeypatch.setattr("nautilus.training.chunks.WIDEST_RESULT", 8)
    d, function = Draw("cpu", 0), suite.linear_cross_entropy
    args = d.normal(70, 16) * 8, d.weight(700, 16), d.integers(700, 70)
    assert_meets_contract(nautilus.compile(function, interpret=True, strict=True), function, args)


def test_the_cuda_generator_serves_both_passes_of_attention():
    report = nautilus.explain(suite.causal_attention, *(meta(2, 16, 4096, 128) for _ in range(3)), backend="cuda")
    assert [kernel.backend for kernel in report.kernels] == ["cuda"] * 4
    assert report.scratch_bytes == 2 * 16 * 4096 * 4


def test_the_example_follows_eager(capsys, monkeypatch):
    monkeypatch.setattr("nautilus.pipeline.compile_program", evaluating)
    assert train_gpt2.main(["--tiny", "--compare", "--steps", "3", "--batch", "1", "--effort", "none"]) == 0
    assert "from eager's" in capsys.readouterr().out


def test_the_example_names_a_text_that_is_too_short(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("too short")
    with pytest.raises(SystemExit):
        train_gpt2.main(["--tiny", "--text", str(tmp_path / "a.txt")])
    assert "has 9 bytes" in capsys.readouterr().err


ON_GPU = {
    "causal": (suite.causal_attention, suite.qkv(2, 4, 4, 1000, 1000, 128)),
    "grouped": (suite.causal_gqa, suite.qkv(1, 8, 2, 1024, 1024, 64)),
    "sigmoid": (suite.sigmoid_attention, suite.qkv(1, 4, 4, 1024, 1024, 128)),
    "sdpa": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), suite.qkv(1, 4, 4, 577, 577, 64)),
    "huge_logits": (padded, lambda d: hard_inputs(d, 512, 64, scale=30)),
    "layer_norm": (suite.layer_norm, lambda d: (d.normal(3000, 1024), d.normal(1024), d.normal(1024))),
    "loss": (suite.linear_cross_entropy, lambda d: (d.normal(3000, 640), d.weight(5001, 640), d.integers(5001, 3000))),
}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("name", ON_GPU)
def test_gradients_on_a_gpu_meet_the_contract_and_repeat(name, backend):
    function, inputs = ON_GPU[name]
    args, compiled = inputs(Draw("cuda", 0)), nautilus.compile(function, strict=True, effort="none", backend=backend)
    assert_meets_contract(compiled, function, args)
    assert all(map(torch.equal, with_gradients(compiled, args), with_gradients(compiled, args)))


@pytest.mark.gpu
def test_training_memory_on_a_gpu_is_linear_in_the_length():
    args = suite.qkv(1, 2, 2, 16384, 16384, 64)(Draw("cuda", 0))
    compiled = nautilus.compile(suite.causal_attention, strict=True, effort="none")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with_gradients(compiled, args)
    assert torch.cuda.max_memory_allocated() - before < 12 * args[0].nbytes  # one matrix of scores is 256 times it
