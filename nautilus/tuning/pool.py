"""Worker processes that build kernels. A crash or a hang costs one job, and idle workers go away."""

import json
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from triton import knobs

from nautilus.errors import Unsupported, without_frames

MOST_WORKERS, START_SECONDS, JOB_SECONDS, IDLE_SECONDS = 14, 120.0, 90.0, 120.0
Job = Callable[[], Any]


class Workers(Protocol):
    """A job's future fails with Unsupported if the job does. A `threadsafe` job may run on a thread of this process."""

    size: int

    def submit(self, job: Job, threadsafe: bool = False) -> Future[Any]: ...


class Inline:
    """Runs each job at once in this process, which for a few jobs is quicker than starting workers."""

    size = 1

    def submit(self, job: Job, threadsafe: bool = False) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(job())
        except Unsupported as reason:
            future.set_exception(without_frames(reason))
        return future


class Lost(Unsupported):
    """A worker died or hung. That may be the machine's fault and not the job's."""


def _with_cache(folder: str, job: Job) -> Any:
    """Binaries go where the launch will look. Inductor moves that place when it first compiles."""
    knobs.cache.dir = folder
    return job()


class _Nursery:
    """A fresh interpreter that workers are forked from. This process cannot be: it has threads and a CUDA context."""

    def __init__(self, preparations: Sequence[str]) -> None:
        self.ready = False
        self.requests, theirs = socket.socketpair()
        settings = json.dumps([list(map(str, sys.path)), preparations])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), settings],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )

    def stop(self) -> None:
        self.ready = False
        self.requests.close()
        self.process.kill()
        self.process.wait()


class _Worker:
    def __init__(self, nursery: _Nursery, seconds: float) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(nursery.requests, [b"w"], [theirs.fileno()])
            self._line = ours.makefile("rwb")
            ours.settimeout(START_SECONDS)
            self._process: int = pickle.load(self._line)
            ours.settimeout(seconds)
        nursery.ready = True

    def run(self, job: Job) -> tuple[bool, Any]:
        pickle.dump(pickle.dumps(job), self._line)
        self._line.flush()
        try:
            reply: tuple[bool, Any] = pickle.load(self._line)
        except TimeoutError:
            os.killpg(self._process, signal.SIGKILL)  # with any assembler that it started
            raise
        return reply

    def stop(self) -> None:
        with suppress(OSError):
            self._line.close()


class Pool:
    """Each worker is served by one thread of this process. `preparations` name functions that run before any job."""

    def __init__(self, size: int, preparations: Sequence[str] = (), job_seconds: float = JOB_SECONDS) -> None:
        self.size, self._preparations, self._job_seconds = size, preparations, job_seconds
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Any]]] = queue.SimpleQueue()
        self._lock, self._threads = threading.Lock(), 0
        self._nursery: _Nursery | None = None
        self._meanwhile = ThreadPoolExecutor(size, "nautilus-early-build")

    def start(self) -> None:
        """Have the workers get ready while the caller does something else."""
        with suppress(OSError):
            self._living_nursery()
        with self._lock:
            for _ in range(self._threads, self.size):
                threading.Thread(target=self._serve, name="nautilus-build", daemon=True).start()
            self._threads = self.size

    def submit(self, job: Job, threadsafe: bool = False) -> Future[Any]:
        if threadsafe and not (self._nursery and self._nursery.ready):  # its imports can take most of a short budget
            return self._meanwhile.submit(job)
        future: Future[Any] = Future()
        self._jobs.put((partial(_with_cache, knobs.cache.dir, job), future))
        self.start()
        return future

    def _living_nursery(self) -> _Nursery:
        with self._lock:
            if self._nursery is None or self._nursery.process.poll() is not None:
                self._nursery = _Nursery(self._preparations)
            return self._nursery

    def _next(self) -> tuple[Job, Future[Any]] | None:
        while True:
            with suppress(queue.Empty):
                return self._jobs.get(timeout=IDLE_SECONDS)
            with self._lock:
                if self._jobs.empty():
                    self._threads -= 1
                    if self._threads == 0 and self._nursery:
                        self._nursery.stop()
                    return None

    def _serve(self) -> None:
        worker = None
        with suppress(OSError, EOFError):
            worker = _Worker(self._living_nursery(), self._job_seconds)
        while item := self._next():
            job, future = item
            if not future.set_running_or_notify_cancel():
                continue
            try:
                worker = worker or _Worker(self._living_nursery(), self._job_seconds)
                succeeded, value = worker.run(job)
            except Exception as error:
                if worker:
                    worker.stop()
                worker = None
                cause = "it died" if isinstance(error, EOFError) else str(error) or type(error).__name__
                future.set_exception(Lost(f"the worker process was lost: {cause}"))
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
    return Pool(max(1, min(cores - 2, MOST_WORKERS)), ["nautilus.tuning.preparation:prepare"])
