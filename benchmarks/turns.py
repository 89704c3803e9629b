"""Processes that compile side by side, and take turns at the one GPU so that none times another's kernels."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

ON_THE_GPU = ("arguments", "references", "checking", "loading", "timing", "racing")  # of the tuner's phases


class Turns:
    """One process's part in a run. All of the processes are given the same `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.waited, self._held = folder, 0.0, False

    def claim(self, name: str) -> bool:
        """Whether this process is the first to ask for a workload."""
        try:
            (self.folder / f"{name}.claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def now(self) -> float:
        """A clock that stands still while this process waits for its turn."""
        return time.monotonic() - self.waited

    @contextmanager
    def taken(self) -> Iterator[None]:
        if self._held:
            yield
            return
        with (self.folder / "turn").open("w") as lock:
            asked = time.monotonic()
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.waited, self._held = self.waited + time.monotonic() - asked, True
            try:
                yield
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            finally:
                self._held = False
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile still has the file open

    @contextmanager
    def by_the_tuners(self, processes: int) -> Iterator[None]:
        """Nautilus's tuner and Inductor's wait for their turn, and ours builds on a share of the cores."""
        from torch._inductor.runtime.benchmarking import benchmarker

        from nautilus.tuning import machine, pool, rig

        plain = rig.Rig.phase

        @contextmanager
        def phase(own: Any, name: str) -> Iterator[None]:
            with self.taken() if name in ON_THE_GPU else nullcontext(), plain(own, name):
                yield

        builders = min(max(2 * len(os.sched_getaffinity(0)) // processes, 2), pool.MOST_WORKERS)
        with (
            mock.patch.object(rig.Rig, "phase", phase),
            mock.patch.object(machine.Gpu, "now", lambda _: self.now()),
            mock.patch.object(pool, "MOST_WORKERS", builders),
            mock.patch.object(benchmarker, "benchmark_gpu", self.taken()(benchmarker.benchmark_gpu)),
        ):
            yield
