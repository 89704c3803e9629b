"""Once tuning is over, nothing of it holds a tensor, whether or not the garbage collector runs."""

import gc
import sys
import weakref
from importlib import import_module

import pytest
import torch

from nautilus.errors import Unsupported
from nautilus.tuning import proposals
from tests.tuning.machines import Simulated, Unbuilt


class Picky(Unbuilt):
    def __call__(self):
        if self.kernel.knobs["warps"] == 8:
            raise Unsupported("too many warps")
        return super().__call__()


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_neither_copies_nor_the_callers_tensors_outlive_tuning(rows, monkeypatch, no_collection):
    kept, seen = [], []

    def import_keeping_the_stack(name):
        kept.append(sys._getframe())  # as Optuna does, in the error of each optional import
        return import_module(name)

    class Watching(Simulated):
        def timers(self, functions, args, floor_us):
            seen.extend(map(weakref.ref, args))
            return super().timers(functions, args, floor_us)

    def caller():
        activation = torch.ones(3)
        seen.append(weakref.ref(activation))
        rows.tune(Watching(seconds_a_trial=0.1), job=Picky)

    monkeypatch.setattr(proposals, "import_module", import_keeping_the_stack)
    proposals._optuna.cache_clear()
    caller()
    assert kept
    assert "unbuildable" in {trial.outcome for trial in rows.record().trials}
    assert not any(reference() is not None for reference in seen)
