import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from nautilus.errors import Unsupported
from nautilus.tuning.builds import Builder
from nautilus.tuning.pool import Lost, Pool, shared_pool
from tests.tuning.machines import SETTING, Searched, Unbuilt, row_sums


def test_a_failure_a_crash_and_a_hang_each_cost_one_job():
    pool = Pool(1, job_seconds=1)
    jobs = [partial(int, "x"), os.getpid, os.abort, partial(time.sleep, 600), partial(print, "noise"), os.getpid]
    failed, first, crashed, hung, noisy, last = map(pool.submit, jobs)
    with pytest.raises(Unsupported, match="invalid literal"):
        failed.result()
    assert isinstance(crashed.exception(), Lost)
    assert "timed out" in str(hung.exception())
    assert noisy.result() is None
    assert len({os.getpid(), first.result(), last.result()}) == 3


def test_a_threadsafe_job_does_not_wait_for_the_workers_to_start():
    pool = Pool(1)
    assert pool.submit(os.getpid, threadsafe=True).result() == os.getpid()
    assert pool.submit(os.getpid).result() == pool.submit(os.getpid, threadsafe=True).result() != os.getpid()


def test_if_workers_cannot_start_the_cost_models_pick_is_built_here(rows):
    builder = Builder(SETTING.target, Pool(1, ["no_such_module:prepare"]), Unbuilt)
    (decision,) = builder.model_picks(rows.spaces).values()
    assert decision.choices[0] == decision.plan.stages[0].choices[0]


def test_the_shared_workers_build_real_kernels(rows):
    stage = rows.spaces[0].plans[0].stages[0]
    build = Builder(SETTING.target, shared_pool()).start(stage, stage.choices[0])
    assert build.failure is None
    assert build.resources.registers > 0


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_workers_follow_tritons_cache_when_it_moves(backend, tmp_path, monkeypatch):
    """Inductor moves it. A launch that missed the workers' binary would build each candidate again, one at a time."""
    pool = Pool(1)
    pool.submit(os.getpid).result()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "moved"))
    rows = Searched(row_sums, torch.randn(6, 200), setting=replace(SETTING, backend=backend))
    (stage,) = rows.spaces[0].plans[0].stages
    assert Builder(SETTING.target, pool).start(stage, stage.choices[0]).failure is None
    assert list((tmp_path / "moved").glob("*/*.cubin"))
