from dataclasses import replace

import pytest
import torch

from nautilus.schedules import targets
from tests.hazards.harness import Draw, Machine

ON_THE_GPU = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("auto", "triton", "cuda")]


@pytest.fixture(params=["interpreter", *ON_THE_GPU])
def machine(request, monkeypatch):
    # The interpreter runs one block at a time, so its schedules are those for a GPU of few processors.
    monkeypatch.setattr(targets, "DEFAULT", replace(targets.DEFAULT, processors=2))
    yield Machine(request.param)
    torch._dynamo.reset()


@pytest.fixture
def dtype():
    """A test that is marked `in_both_types` overrides this."""
    return torch.float32


@pytest.fixture
def draw(machine, dtype):
    return Draw(machine.device, dtype)


@pytest.fixture
def check(machine):
    return machine.check
