"""How whole models are cut into regions."""

from dataclasses import replace

import pytest
import torch

from nautilus.frontend import trace
from nautilus.ir.algebra import Definition, Program, Update, View, axes_of
from nautilus.ir.build import load
from nautilus.ir.expr import Tensor
from nautilus.schedules.regions import partition, region_key
from tests.frontend.lifting import assert_lifts
from tests.frontend.scheduling import Scheduled, Staged


def model_case(name, *args, **settings):
    pytest.importorskip("transformers")
    from benchmarks.model_cases import CASES

    return CASES[name](*args, **settings)


def regions(function, *args):
    (program,) = trace(function, args).programs
    return [part for part in partition(program) if isinstance(part, Program)]


def model_regions(name, layers, **settings):
    case = model_case(name, "meta", torch.bfloat16, num_hidden_layers=layers, **settings)
    return regions(case.step, *case.args)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("name", "attention", "per_layer", "widest"),
    [
        ("decode_b8", "sdpa", 6, 8 * 128256),
        ("decode_b1", "eager", 6, 128256),
        ("prefill", "sdpa", 10, 2048 * 8192),
        ("bert", "eager", 9, 32 * 512 * 3072),
        ("vit", "sdpa", 8, 64 * 197 * 3072),
    ],
)
def test_a_layer_adds_few_regions_and_none_that_is_new(name, attention, per_layer, widest):
    two, three = (model_regions(name, layers, attention=attention) for layers in (2, 3))
    assert len(three) - len(two) == per_layer
    assert len(set(map(region_key, three))) == len(set(map(region_key, two)))
    stored = [step.tensor for region in three for step in region.steps if isinstance(step, Definition)]
    assert max(tensor.numel for tensor in stored) == widest
    assert not any(len(tensor.shape) == 4 and tensor.shape[-1] != 64 for tensor in stored), "scores are stored"


def test_keys_values_and_counters_are_each_written_by_one_kernel():
    updates = [region.steps for region in model_regions("decode_b1", 3) if isinstance(region.steps[0], Update)]
    assert list(map(len, updates)) == [2, 2, 2, 3]


@pytest.mark.parametrize(("rows", "outputs"), [(8, [2]), (8192, [1, 1, 1])])
def test_a_shared_norm_is_stored_only_for_heavy_products(rows, outputs):
    def projections(x, a, b):
        x = torch.nn.functional.rms_norm(x, [1024])
        return x @ a, x @ b

    found = regions(projections, meta(rows, 1024), meta(1024, 1024), meta(1024, 1024))
    assert [len(region.outputs) for region in found] == outputs


def test_what_is_larger_than_its_sources_is_computed_again_by_each_user():
    def nearest_both_ways(x, y):
        distances = (x[:, None] - y).square().sum(-1)
        return distances.amin(0), distances.amin(1)

    found = regions(nearest_both_ways, meta(9000, 3), meta(8000, 3))
    assert [output.shape for region in found for output in region.outputs] == [(8000,), (9000,)]


def test_keys_are_rotated_before_they_are_repeated():
    def grouped(q, k, angle):
        return torch.nn.functional.scaled_dot_product_attention(q, k * angle.cos(), k, enable_gqa=True)

    found = regions(grouped, meta(1, 8, 512, 64), meta(1, 2, 512, 64), meta(512, 64))
    assert [region.outputs[0].shape[1] for region in found] == [2, 8]


def swap(x, y, z):
    kept = x.clone()
    x.copy_(y)
    y.copy_(z)
    z.copy_(kept.T)


def read_between_writes(x, y, z):
    before = x.T * 2
    x.add_(1)
    between = x.T + y
    y.mul_(z)
    return before, between, y.T - 1


def rows_and_wholes(x, y, z):
    x[0] += y[1]
    total = z + y[2]
    y[:, 1] = x[2]
    return total, x + 1


@pytest.mark.parametrize("function", [swap, read_between_writes, rows_and_wholes])
def test_steps_that_share_a_kernel_see_the_values_that_eager_sees(function):
    assert_lifts(function, *(torch.randn(40, 40) for _ in range(3)), runner=Scheduled)


def test_an_update_keeps_its_place_among_reads_of_its_memory_under_another_name():
    x, before, after = (Tensor.dense(name, [8], torch.float32) for name in ("x", "before", "after"))
    alias, (i,) = replace(x, name="alias"), axes_of([8])
    mirrored = load(alias, [7 - i])
    steps = (
        View(alias, x),
        Definition(before, mirrored),
        Update(x, (i,), (i,), load(x, [i]) + 1),
        Definition(after, mirrored),
    )
    parts = partition(Program("f", (x,), steps, (before, after)))
    assert [[step.tensor for step in part.steps] for part in parts[1:]] == [[before], [x], [after]]


@pytest.mark.parametrize(("name", "runner"), [("decode_b1", Scheduled), ("decode_b8", Staged)])
def test_the_schedule_of_a_decode_step_is_right(name, runner):
    sizes = {"hidden_size": 128, "intermediate_size": 640, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "vocab_size": 50, "num_hidden_layers": 2, "cache_length": 1030}
    ours, theirs = (model_case(name, "cpu", torch.float32, **sizes) for _ in range(2))
    scheduled = runner(ours.step)
    for _ in range(2):  # the second step reads what the first has cached
        torch.testing.assert_close(scheduled(*ours.args), theirs.step(*theirs.args), rtol=1e-4, atol=1e-5)
    assert len(scheduled.programs) == 1
