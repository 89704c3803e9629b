"""What the scheduler makes of the benchmark functions, generated and run."""

from itertools import islice

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import judge, widened
from benchmarks.suite import WORKLOADS
from tests.codegen.programs import loaded
from tests.schedules.running import every_family, searched
from tests.workloads import small

NAMES = "attn_causal_gqa", "decode_int4_kv", "nf4_linear", "linear_cross_entropy", "nearest_centroid", "add_rmsnorm"


@pytest.mark.parametrize("name", NAMES)
def test_generated_code_meets_the_contract(name, device):
    fn, args = small(name)
    wide = [widened(arg) for arg in args]
    eager, exact = tree_leaves(fn(*args)), tree_leaves(fn(*wide))
    ranked = WORKLOADS[name].ranked and WORKLOADS[name].ranked(*wide)
    by_name = dict(zip(fn.__code__.co_varnames, args, strict=False))
    for label, schedule in islice(every_family(*searched(fn, args)), 2):
        got = loaded(schedule, device)(*(by_name[value.name].to(device) for value in schedule.inputs))
        assert judge([tensor.cpu() for tensor in got], eager, exact, ranked)["right"], label
