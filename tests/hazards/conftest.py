import pytest
import torch

from tests.hazards.harness import Draw, Machine

ON_THE_GPU = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("auto", "triton", "cuda")]


@pytest.fixture(params=["interpreter", *ON_THE_GPU])
def machine(request):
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
