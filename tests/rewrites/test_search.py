import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nautilus.frontend import trace
from nautilus.ir.algebra import Program
from nautilus.ir.build import apply, cast, reduce, substitute, where
from nautilus.ir.expr import Axis, in_order, tensors_read
from nautilus.ir.sizes import Bucket
from nautilus.rewrites import Limits, are_equal, variants
from nautilus.schedules.regions import partition
from tests.rewrites.terms import attend, data, dot, draw, exp, hidden, i, j, rewritten, softmax, total, value
from tests.workloads import SMALL_INPUTS, small

ATTENTION = attend(softmax(hidden(j <= i, dot() * 0.25)))


def assert_equal_in_float64(terms, found, inputs):
    for variant in found:
        assert are_equal(terms, variant.terms, Bucket())
        for term, new in zip(terms, variant.terms, strict=True):
            exact = value(term, inputs, True)
            torch.testing.assert_close(value(new, inputs, True, term.free), exact, equal_nan=True, rtol=1e-7, atol=1e-7)


def test_a_variant_lists_only_the_rules_that_it_needed():
    found = rewritten(attend(softmax(dot("1") / 4) - 0.5 * softmax(dot("2"))))
    local = ("base_two", "reciprocal", "merge_scales", "scale_past_extreme", "scale_past_difference")
    assert found["direct"].rules == local
    assert found["fused"].rules == (*local, "float_factor", "pull_normaliser", "split_sum")


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(), "saturated"),
        (Limits(steps=2), "2 steps"),
        (Limits(nodes=24), "24 nodes"),
        (Limits(matches=3), "3 matches"),
        (Limits(seconds=0), "0 s"),
    ],
)
def test_saturation_says_why_it_stopped_and_is_right_anyway(limits, reason):
    found, (note,) = variants([ATTENTION], Bucket(), limits)
    assert reason in note.split(", with")[0]
    assert_equal_in_float64([ATTENTION], found, draw([ATTENTION]))


def test_a_large_product_is_cut_off_by_size():
    body = data("x", i, j)
    for n in range(12):
        body = (body * data(f"row{n}", i)) * (data(f"y{n}", i, j) / data(f"scale{n}", i))
    found, (note,) = variants([total(j, body)], Bucket(), Limits(seconds=60))
    assert "limit of 2000 nodes" in note
    assert_equal_in_float64([total(j, body)], found, draw([body]))


def test_a_very_deep_term_is_returned_as_written():
    term = dot()
    for _ in range(2000):
        term = exp(term)
    (found,), (note,) = variants([term], Bucket())
    assert found.terms == (term,) and note.startswith("not rewritten")


def test_membership_refuses_other_terms():
    (variant,) = rewritten(ATTENTION).values()
    assert are_equal([ATTENTION], variant.terms, Bucket())
    for other in (attend(softmax(hidden(j <= i, dot() * 0.5))), attend(softmax(hidden(j < i, dot() * 0.25)))):
        assert not are_equal([other], variant.terms, Bucket())
    assert not are_equal([ATTENTION], [variant.terms[0].args[0]], Bucket())
    assert not are_equal([ATTENTION], [], Bucket())


SCRIPT = """
import sys
from tests.rewrites.terms import *
assert variants([exp(data("x", i)) / 3], Bucket())[0][0].name == variants([dot()], Bucket())[0][0].name == "written"
assert "egglog" not in sys.modules
s = dot() * data("a", i) * data("b", j) * data("c", i)
print(variants([attend(softmax(s / 3) + softmax(dot("2"))), attend(s / total(j, s))], Bucket()))
"""


def test_egglog_loads_only_when_needed_and_processes_agree():
    first, second = (
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and b"reordered" in first


@pytest.mark.parametrize("name", SMALL_INPUTS)
def test_the_benchmark_regions_saturate_and_keep_their_values(name):
    function, args = small(name)
    (program,) = trace(function, args).programs
    for region in (part for part in partition(program) if isinstance(part, Program)):
        terms = [step.body for step in region.steps]
        found, notes = variants(terms, region.bucket, Limits(seconds=60))
        assert all("saturated" in note for note in notes)
        whole = {t.name: lambda x: x.abs() * 5 for t in tensors_read(*terms) if not t.dtype.is_floating_point}
        assert_equal_in_float64(terms, found, draw(terms, **whole))


a, b, c = Axis("i0", 5), Axis("i1", 5), Axis("i2", 3)
LEAVES = [data("x", a, b), data("y", b, c), data("z", a, c), data("r", a), data("s", b)]
MASKS = [b <= a, a < 3, data("keep", a, b, dtype=torch.bool)]


def _normalised(x, axis, op):
    if op == "softmax":
        weights = exp(x - reduce("max", axis, x))
        return weights / reduce("sum", axis, weights)
    return x * apply("rsqrt", reduce("sum", axis, x * x) + 1)


def _random_term(random, depth):
    if depth == 0 or random.random() < 0.1:
        return random.choice(LEAVES)
    x, axis, mask = _random_term(random, depth - 1), random.choice([a, b, c]), random.choice(MASKS)
    number = random.choice([0.5, 3.0, -2.0, 1 / 3, 2.0])
    return random.choice(
        [
            lambda: apply(random.choice(["add", "sub"]), x, _random_term(random, depth - 1)),
            lambda: x * _random_term(random, depth - 1),
            lambda: total(axis, x * _random_term(random, depth - 1)),
            lambda: random.choice([x * number, number * x, x / number]),
            lambda: apply(random.choice(["neg", "tanh"]), x),
            lambda: random.choice([where(mask, x, 0), where(mask, -7, x), x * cast(mask, torch.float32)]),
            lambda: reduce(random.choice(["sum", "max", "min"]), axis, x),
            lambda: _normalised(x, axis, random.choice(["softmax", "rms"])),
            lambda: _normalised(hidden(b <= a, x), b, "softmax"),
            lambda: substitute(x, {a: b, b: a}),
        ]
    )()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_random_terms_keep_their_values(random):
    first, second = _random_term(random, 4), _random_term(random, 3)
    product = first * second
    terms = [total(in_order(product.free or {a})[-1], product), first]
    assert_equal_in_float64(terms, variants(terms, Bucket())[0], draw(terms))
