"""The wide set's own functions and references, and the turns that processes take at the GPU."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F

from benchmarks import suite, wide
from benchmarks.turns import Turns
from benchmarks.workload import Draw
from tests.tuning.machines import Searched, Simulated, row_sums

PLAIN = {
    "global": suite.attention,
    "causal": suite.causal_attention,
    "alibi": suite.alibi_attention,
    "grouped": suite.causal_gqa,
    "softcap": suite.softcap_attention,
    "window": suite.window_attention,
}


@pytest.mark.parametrize("kind", wide.KINDS)
def test_attention_by_rows_is_the_plain_form(kind, monkeypatch):
    monkeypatch.setattr(wide, "MOST_SCORES", 1000)
    for module in (wide, suite):
        monkeypatch.setattr(module, "WINDOW", 9)
    q, k, v = (x.double() for x in suite.qkv(1, 4, 2 if kind == "grouped" else 4, 37, 37, 8)(Draw("cpu", 0)))
    monkeypatch.setattr(suite, "scores", lambda q, k: q @ k.mT)
    wanted = PLAIN[kind](q, k, v)
    torch.testing.assert_close(wide.by_rows(kind, q, k, v), wanted)
    torch.testing.assert_close(wide.attention(kind, q[:, :, -1:], k, v), wanted[:, :, -1:])


def test_a_window_for_one_query_is_its_last_keys(monkeypatch):
    monkeypatch.setattr(wide, "WINDOW", 9)
    args = [x.float() for x in suite.qkv(1, 2, 2, 1, 37, 8)(Draw("cpu", 0))]
    peer = wide.on_the_last_keys(lambda: F.scaled_dot_product_attention)
    torch.testing.assert_close(peer(*args), wide.attention("window", *args))


def test_a_workload_goes_to_one_process(tmp_path):
    first, second = Turns(tmp_path), Turns(tmp_path)
    assert [first.claim("a"), second.claim("a"), second.claim("b")] == [True, False, True]


def test_the_tuner_times_nothing_during_another_turn(tmp_path):
    ours, theirs, machine = Turns(tmp_path), Turns(tmp_path), Simulated()
    found, asked = Searched(row_sums, torch.randn(8, 300)), threading.Event()
    with ours.by_the_tuners(2):
        taken, ours.taken = ours.taken, lambda: (asked.set(), taken())[1]
        tuning = threading.Thread(target=found.tune, args=[machine])
        with theirs.taken():
            tuning.start()
            assert asked.wait(60)
            time.sleep(0.2)
            assert machine.timed == 0
        tuning.join()
    assert machine.timed > 0 and ours.now() < time.monotonic() - 0.1
