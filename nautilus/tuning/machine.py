"""What the tuner needs of a device and a clock, and the GPU that provides it."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, Protocol, TypeAlias

import torch

from nautilus import codegen, runtime
from nautilus.collector import without_collection
from nautilus.ir.tile import TileProgram
from nautilus.tuning.tensors import bytes_of, copies

Function: TypeAlias = Callable[..., Any]
# Runs for about so many microseconds, and at least once, and gives the microseconds of one call.
Timer: TypeAlias = Callable[[float], float]
CACHES_OF_INPUTS, MOST_INPUT_SETS, LONGEST_ROTATION_US = 4, 64, 1000
# The power limiter bites after some tens of milliseconds of heavy work, and then slows whatever runs next.
RACE_US, HEAVY_US, REST_SECONDS, SHORT_REST_SECONDS = 3000.0, 30.0, 0.03, 0.005


class Machine(Protocol):
    name: str
    device: torch.device

    def session(self) -> AbstractContextManager[None]:
        """In force while anything is run."""

    def load(self, program: TileProgram) -> Function: ...

    def timers(self, functions: Sequence[Function], args: Sequence[Any], floor_us: float) -> list[Timer]: ...

    def settle(self) -> None:
        """Wait for what was launched. Raises if a kernel has left the device unusable."""

    def now(self) -> float: ...

    def rest(self, seconds: float) -> None: ...


def race(machine: Machine, timers: Sequence[Timer], rounds: int) -> list[float]:
    """The median time of each. They take turns in shuffled order, each after a rest."""
    slowest = max(timer(0) for timer in timers)
    times: list[list[float]] = [[] for _ in timers]
    chance = random.Random(0)
    for _ in range(rounds if slowest < 10 * RACE_US else 1):
        for place in chance.sample(range(len(timers)), len(timers)):
            machine.rest(REST_SECONDS if slowest > HEAVY_US else SHORT_REST_SECONDS)
            times[place].append(timers[place](RACE_US))
    return [statistics.median(each) for each in times]


class Gpu:
    """Times CUDA graphs that cycle through enough copies of the inputs to overflow the L2 cache.

    Such a time holds neither launch overhead, nor cache hits that real use would not have.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self.name = torch.cuda.get_device_name(self.device)
        self._last: torch.cuda.CUDAGraph | None = None  # keeps alive the memory pool that all of the graphs share

    @contextmanager
    def session(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.no_grad(), torch.autocast("cuda", enabled=False):
            try:
                yield
            finally:
                self._last = None
                gc.collect()  # a cycle that holds one frame holds the whole stack, and the callers' tensors
                with suppress(RuntimeError):
                    torch.cuda.empty_cache()

    def load(self, program: TileProgram) -> Function:
        return runtime.load(codegen.module_source(program), program.name)

    def timers(self, functions: Sequence[Function], args: Sequence[Any], floor_us: float) -> list[Timer]:
        cache_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        # Work that takes long on few bytes does not feel the cache.
        needed = min(CACHES_OF_INPUTS * cache_bytes / max(bytes_of(args), 1), LONGEST_ROTATION_US / max(floor_us, 1))
        count = min(MOST_INPUT_SETS, int(needed) + 1)
        sets: Sequence[Sequence[Any]] = [args] * count
        if count > 1 and args:
            sets = list(zip(*(copies(arg, count) for arg in args), strict=True))
        return [_Replay(self._captured(function, sets), sets) for function in functions]

    def _captured(self, function: Function, sets: Sequence[Sequence[Any]]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        graph, last, self._last = torch.cuda.CUDAGraph(), self._last, None
        self.settle()
        # Collecting an old graph in the middle of a capture would spoil the capture.
        with torch.cuda.stream(_side_stream(self.device)), without_collection():
            function(*sets[0])
            self.settle()
            graph.capture_begin(pool=last.pool() if last else None, capture_error_mode="thread_local")
            try:
                for args in sets:
                    function(*args)
            finally:
                graph.capture_end()
        self._last = graph
        return graph

    def settle(self) -> None:
        torch.cuda.synchronize(self.device)

    def now(self) -> float:
        return time.monotonic()

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)


@cache
def _side_stream(device: torch.device) -> Any:
    """One for good, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, sets: Sequence[Sequence[Any]]) -> None:
        self._graph, self._sets = graph, sets  # the graph does not keep its inputs alive
        self._graph_us = float("inf")

    def __call__(self, microseconds: float) -> float:
        times = int(microseconds / self._graph_us) + 1
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # so that the timed replays are queued while the GPU is busy
        start.record()
        for _ in range(times):
            self._graph.replay()
        end.record()
        end.synchronize()
        self._graph_us = max(float(start.elapsed_time(end)) * 1000 / times, 1.0)
        return self._graph_us / len(self._sets)
