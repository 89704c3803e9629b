from itertools import islice

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import judge, widened
from benchmarks.suite import WORKLOADS
from benchmarks.workload import Draw
from nautilus.frontend import trace
from nautilus.ir.algebra import Program
from nautilus.schedules.crossing import crossed
from nautilus.schedules.regions import partition
from tests.schedules.running import every_family, run, searched
from tests.workloads import SMALL_INPUTS, small


@pytest.mark.parametrize("name", SMALL_INPUTS)
def test_each_family_meets_the_contract(name):
    fn, args = small(name)
    wide = [widened(arg) for arg in args]
    eager, exact = tree_leaves(fn(*args)), tree_leaves(fn(*wide))
    ranked = WORKLOADS[name].ranked and WORKLOADS[name].ranked(*wide)
    for label, schedule in islice(every_family(*searched(fn, args)), 6):
        assert judge(run(schedule, fn, args), eager, exact, ranked)["right"], label


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if not workload.backward])
def test_nothing_is_stored_before_the_search_at_full_size(name):
    (program,) = trace(WORKLOADS[name].fn, WORKLOADS[name].inputs(Draw("meta", 0))).programs
    assert sum(isinstance(part, Program) for part in crossed(partition(program), program)) == 1
