"""What the tests run in other processes. Each is told its cache folder, and fails by its exit status."""

import json
import os
import resource
import signal
from contextlib import contextmanager
from functools import partial

import torch

import nautilus
import nautilus.api
from nautilus import pipeline
from nautilus.tuning import store
from nautilus.tuning.shared import SharedLedger
from tests.tuning.machines import Searched, Simulated, Unbuilt, row_sums

NOBODY = 65534


def call(cache, barrier=None):
    os.environ["NAUTILUS_CACHE_DIR"] = str(cache)
    if barrier:
        barrier.wait(60)
    x = torch.randn(6, 200)
    torch.compiler.reset()
    torch.testing.assert_close(nautilus.compile(row_sums, interpret=True, strict=True)(x), row_sums(x))


def call_with_no_search(cache):
    pipeline.search = None
    call(cache)


def call_and_tune(cache, barrier=None):
    call(cache, barrier)
    (decision,) = Searched(row_sums, torch.randn(6, 200)).tune(Simulated(seconds_a_trial=2), ledger=SharedLedger())
    assert decision.measured_us


def _leave_tritons_own_cache_out():
    pipeline.Builder = partial(pipeline.Builder, job=Unbuilt)


def with_a_full_disk(cache):
    _leave_tritons_own_cache_out()
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
    call_and_tune(cache)


def with_no_right_to_write(cache):
    _leave_tritons_own_cache_out()
    call_and_tune(cache.parent / "elsewhere")  # for the imports, which another user may be unable to read
    cache.mkdir(mode=0o500)
    os.seteuid(os.getuid() or NOBODY)  # root may write anywhere
    call_and_tune(cache)
    os.seteuid(os.getuid())


def die_in_a_write(cache):
    def half_written(handle, *_, **__):
        os.write(handle, b'{"source": "def row_su')
        os.kill(os.getpid(), signal.SIGKILL)

    store.os = type("Os", (), {**vars(os), "fdopen": staticmethod(half_written)})
    call(cache)


class Witness(SharedLedger):
    """Notes the candidates that this worker runs. It keeps step with others at a `barrier`, and may die in a trial."""

    def __init__(self, storage, notes, barrier, dies_at):
        super().__init__(storage)
        self._notes, self._barrier, self._dies_at, self._ran = notes, barrier, dies_at, []

    @contextmanager
    def running(self, stage, choice):
        self._ran.append([choice.family, sorted(choice.knobs.items())])
        self._notes.write_text(json.dumps(self._ran))
        if len(self._ran) == self._dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if self._barrier and len(self._ran) <= 3:
            self._barrier.wait(60)
        yield


def work(cache, storage, notes, barrier=None, dies_at=None):
    os.environ["NAUTILUS_CACHE_DIR"] = str(cache)
    searched = Searched(row_sums, torch.randn(6, 200))
    searched.tune(Simulated(seconds_a_trial=0.5), ledger=Witness(storage, notes, barrier, dies_at))
