"""Worker processes that build kernels. A crash or a hang costs one job, and idle workers go away."""

import os
import pickle
import queue
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from nautilus.errors import Unsupported

MOST_WORKERS, JOB_SECONDS, IDLE_SECONDS = 14, 90.0, 120.0
Job = Callable[[], Any]


class Workers(Protocol):
    """A job's future fails with Unsupported if the job does."""

    size: int

    def submit(self, job: Job) -> Future[Any]: ...


class Inline:
    """Runs each job at once in this process, which for a few jobs is quicker than starting workers."""

    size = 1

    def submit(self, job: Job) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(job())
        except Unsupported as reason:
            future.set_exception(reason)
        return future


class Lost(Unsupported):
    """A worker died or hung. That may be the machine's fault and not the job's."""


class _Worker:
    def __init__(self, modules: Sequence[str]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._send((sys.path, modules))

    def _send(self, message: object) -> None:
        assert self.process.stdin
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def run(self, job: Job, seconds: float) -> tuple[bool, Any]:
        assert self.process.stdout
        self._send(pickle.dumps(job))
        waiting = select.poll()
        waiting.register(self.process.stdout, select.POLLIN)
        if not waiting.poll(1000 * seconds):
            raise TimeoutError(f"no answer in {seconds:g} s")
        reply: tuple[bool, Any] = pickle.load(self.process.stdout)
        return reply

    def stop(self) -> None:
        with suppress(OSError), self.process:
            os.killpg(self.process.pid, 9)  # with any assembler that it started


class Pool:
    """Each worker is a fresh interpreter, served by one thread of this process. `modules` are imported ahead."""

    def __init__(self, size: int, modules: Sequence[str] = (), job_seconds: float = JOB_SECONDS) -> None:
        self.size, self._modules, self._job_seconds = size, modules, job_seconds
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Any]]] = queue.SimpleQueue()
        self._lock, self._threads = threading.Lock(), 0

    def start(self) -> None:
        """Have the workers do their imports while the caller does something else."""
        with self._lock:
            for _ in range(self._threads, self.size):
                threading.Thread(target=self._serve, name="nautilus-build", daemon=True).start()
            self._threads = self.size

    def submit(self, job: Job) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        self.start()
        return future

    def _next(self) -> tuple[Job, Future[Any]] | None:
        while True:
            with suppress(queue.Empty):
                return self._jobs.get(timeout=IDLE_SECONDS)
            with self._lock:
                if self._jobs.empty():
                    self._threads -= 1
                    return None

    def _serve(self) -> None:
        worker = None
        with suppress(OSError):
            worker = _Worker(self._modules)
        while item := self._next():
            job, future = item
            if not future.set_running_or_notify_cancel():
                continue
            try:
                worker = worker or _Worker(self._modules)
                succeeded, value = worker.run(job, self._job_seconds)
            except Exception as error:
                if worker:
                    worker.stop()
                worker = None
                future.set_exception(Lost(f"the worker process was lost: {str(error) or type(error).__name__}"))
                continue
            if succeeded:
                future.set_result(value)
            else:
                future.set_exception(Unsupported(value))
        if worker:
            worker.stop()


def shared_pool() -> Pool:
    """This process's pool of builders, started. A forked child gets its own."""
    pool = _pool_of(os.getpid())
    pool.start()
    return pool


@cache
def _pool_of(process: int) -> Pool:
    cores = len(os.sched_getaffinity(0))
    return Pool(max(1, min(cores - 2, MOST_WORKERS)), ["nautilus.codegen"])
