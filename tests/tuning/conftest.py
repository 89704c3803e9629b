import multiprocessing

import pytest
import torch

from tests.tuning.machines import Searched, row_sums


@pytest.fixture(scope="session")
def rows():
    return Searched(row_sums, torch.randn(6, 200))


@pytest.fixture
def spawn():
    """Starts a function in a new process. All are forked from one that has done the slow imports."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["tests.tuning.children"])

    def start(function, *args):
        started.append(context.Process(target=function, args=args))
        started[-1].start()
        return started[-1]

    start.context = context
    yield start
    for process in started:
        process.kill()
        process.join()
