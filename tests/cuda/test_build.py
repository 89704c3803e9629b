"""The cost model's picks at full size, built with no GPU: they fit in registers and use the intended instructions."""

import re

import pytest

from benchmarks.suite import WORKLOADS
from benchmarks.workload import Draw
from nautilus import codegen
from nautilus.schedules.targets import DEFAULT
from tests.codegen.machine_code import clobbered_operands
from tests.schedules.running import best_schedule

INSTRUCTIONS = {
    "attn_causal_gqa": ["HGMMA.64x128x16", "UTMALDG", "UTMASTG", "USETMAXREG", "MUFU.EX2"],
    "linear_cross_entropy": ["HGMMA.64x(192|256)x16", r"UTMALDG\S*MULTICAST"],
    "indexer_topk": ["HGMMA.64x64x16"],
    "decode_int4_kv": ["HMMA.16816", "MOVM", r"LDG\S*128", "HADD2.BF16", "STAS"],
    "nf4_linear": [r"LDG\S*128", "SHFL.IDX"],
    "softmax_long": [r"LDG\S*128", r"STG\S*128", "STAS"],
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_instructions_and_no_spills(name):
    schedule = best_schedule(WORKLOADS[name].fn, *WORKLOADS[name].inputs(Draw("meta", 0)), backend="cuda")
    built = codegen.build(schedule.kernels[0], schedule.bucket, DEFAULT, listings=True)
    assert built.spill_bytes == 0
    assert "serialized" not in built.listings["log"]
    assert [wanted for wanted in INSTRUCTIONS[name] if not re.search(wanted, built.listings["sass"])] == []
    assert clobbered_operands(built.listings["sass"]) == []
    _, after_the_wait = built.listings["sass"].split("ACQBULK")  # before it, one thread divides to find what to pull in
    assert not re.search(r"\bI2FP?\b", after_the_wait)
