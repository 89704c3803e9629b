"""Regions that store their scores, a batch of rows at a time."""

import nautilus
from benchmarks import suite
from benchmarks.accuracy import judge
from benchmarks.workload import Draw
from nautilus.ir import tile_evaluate
from nautilus.schedules import batches
from tests.schedules.running import best_schedule, searched, spaces_of


def test_the_best_keys_of_long_sequences_need_little_scratch():
    d = Draw("meta", 0)
    args = d.normal(65536, 64, 128), d.normal(16384, 128), d.uniform(65536, 64)
    assert nautilus.explain(suite.indexer_topk, *args, target="sm_90a").scratch_bytes <= 256e6


def test_ragged_batches_that_know_their_place(monkeypatch):
    def scores(q, k):
        return suite.causal((q @ k.T).relu().sum(1).float())

    def best(q, k):
        return tuple(scores(q, k).topk(3))

    monkeypatch.setattr(batches, "MOST_BYTES", 1 << 13)
    monkeypatch.setattr("nautilus.schedules.search.HANDICAP", 0.01)
    args = Draw("cpu", 0).normal(23, 16, 16), Draw("cpu", 1).normal(700, 16)
    _, pieces = searched(best, args)
    assert len(pieces) > 4 * len(spaces_of(pieces))
    schedule, wide = best_schedule(best, *args), [arg.float() for arg in args]
    got = tile_evaluate.run(schedule, [args["qk".index(value.name)] for value in schedule.inputs])
    rows = [[part[2:] for part in parts] for parts in (got, best(*args), best(*wide))]
    assert judge(*rows, scores(*wide)[2:])["right"]
