"""CUDA graphs: on a GPU, and on the CPU with a stand-in that repeats the recorded operators on the same memory."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nautilus.frontend import replay, trace
from tests.frontend.lifting import copied, observed


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        result = args[0] if operator._schema.is_mutable else operator(*args, **kwargs or {})
        self.operators += [] if operator.is_view else [(operator, args, kwargs or {}, result)]
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.operators:
            result.copy_(operator(*args, **kwargs))


@pytest.fixture
def graphs(monkeypatch):
    made = []
    stand_ins = {
        "CUDAGraph": lambda: made.append(Graph()) or made[-1],
        "graph": lambda graph, *args, **kwargs: graph,
        "device": nullcontext,
        "is_current_stream_capturing": lambda: False,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(replay, "_capturing", lambda *_: (None, None, []))
    return made


def replaying(function, *args):
    (program,) = trace(function, args).programs
    assert [value.name for value in program.inputs] == list(function.__code__.co_varnames[: len(args)])
    return replay.replaying(program, function)


def test_results_are_the_callers_own_and_alias_as_in_eager(graphs):
    def function(x, weight):
        y = x * weight
        return y, y[1:].T, x, x[2:, 0]

    inputs, weight = [torch.randn(9, 1)[n:][:4].expand(4, 3) for n in range(6)], torch.randn(3)
    replayed = replaying(function, inputs[0], weight)
    results = [replayed(x, weight) for x in inputs]
    torch.testing.assert_close(results, [function(x, weight) for x in inputs])
    for x, (y, tail, same, column) in zip(inputs, results, strict=True):
        assert same is x and column.data_ptr() == x[2:].data_ptr() and tail.data_ptr() == y[1:].data_ptr()
    assert [graph.replays for graph in graphs] == [3]


def test_what_is_written_to_changes_once_a_call_and_has_a_graph_for_each_address(graphs):
    def function(total, x):
        total.add_(x)
        return (total * 2,)

    totals, x = torch.zeros(2, 3), torch.ones(3)
    replayed = replaying(function, totals[0], x)
    assert [int(replayed(totals[n % 2], x)[0][0]) for n in range(8)] == [2, 2, 4, 4, 6, 6, 8, 8]
    assert [graph.replays for graph in graphs] == [2, 2]


def test_an_input_that_moves_late_is_not_read_at_its_old_address(graphs):
    def function(x):
        return (x + 1,)

    first, second = torch.zeros(3), torch.ones(3)
    replayed = replaying(function, first)
    assert [int(replayed(x)[0][0]) for x in [first] * 4 + [second, first] * 3] == [1] * 4 + [2, 1] * 3
    assert [graph.replays for graph in graphs] == [2, 4]


def test_an_operator_that_waits_for_the_gpu_is_named():
    def function(x):
        return (torch.linalg.pinv(x),)

    with pytest.warns(UserWarning, match="without a CUDA graph, since aten.linalg_pinv"):
        assert replaying(function, torch.eye(3)) is function


@pytest.fixture
def replays(monkeypatch):
    counted, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counted.append(original(graph)))
    return counted


def with_graphs(function):
    return torch.compile(function, backend="nautilus", mode="reduce-overhead", dynamic=False)


@pytest.mark.gpu
def test_reduce_overhead_replays_writes_and_random_numbers(replays):
    def step(cache, x, at):
        cache[at] = x * 2
        return cache.sum(0), torch.rand_like(x)

    compiled, (ours, theirs) = with_graphs(step), (torch.zeros(8, 64, device="cuda") for _ in range(2))
    calls = [(torch.randn(1, 64, device="cuda"), torch.tensor([n], device="cuda")) for n in range(7)]
    results = [compiled(ours, *calls[0])]
    replays.clear()  # the tuner times with graphs too
    results += [compiled(ours, *args) for args in calls[1:]]
    torch.testing.assert_close([total for total, _ in results], [step(theirs, *args)[0] for args in calls])
    assert len(replays) == 4 and len({float(noise[0, 0]) for _, noise in results}) == 7


@pytest.mark.gpu
def test_reduce_overhead_replays_both_passes_of_training(replays):
    def function(x, gain):
        return (x * gain).tanh()

    compiled = with_graphs(function)
    calls = [[torch.randn(8, 64, device="cuda", requires_grad=True) for _ in range(2)] for _ in range(10)]
    for args in calls:
        replays.clear()
        torch.testing.assert_close(observed(compiled, args), observed(function, copied(args)), rtol=1e-4, atol=1e-4)
    assert len(replays) == 2
