from nautilus.ir.algebra import Definition, Program
from nautilus.ir.build import apply, reduce
from nautilus.ir.expr import Tensor, tensors_read
from nautilus.ir.space import Variant
from nautilus.schedules.cuts import Cuts
from tests.rewrites.terms import data, exp, i, j, total


def test_a_sum_with_no_repair_is_cut_apart_from_the_statistics_that_it_needs():
    x = data("x", i, j)
    weights = exp(x - reduce("max", j, x))
    term = total(j, apply("log1p", weights / total(j, weights))) / 2
    out = Tensor.dense("out", [i.size], term.dtype)
    region = Program("out", tuple(tensors_read(term)), (Definition(out, term),), (out,))
    candidates = Cuts(region, Variant("written", (term,))).candidates
    assert [[value.op for value in cut] for cut in candidates] == [["max", "sum"], ["sum"]]
