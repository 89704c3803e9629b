"""Time rewriting, proving and scheduling at full size, with no GPU: python -m benchmarks.search_time [NAME ...]

Each function is searched in a process of its own, so that no proof or repair is already known. Capture is left out.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from benchmarks import further, held_out, suite
from benchmarks.workload import Draw
from nautilus.frontend import trace
from nautilus.ir.space import Setting
from nautilus.pipeline import search
from nautilus.schedules.targets import DEFAULT

WORKLOADS = {
    name: w for name, w in (suite.WORKLOADS | further.WORKLOADS | held_out.WORKLOADS).items() if not w.backward
}
CHAINED, COPIES = ("attn_global", "attn_causal_gqa", "swiglu_decode", "lora", "softmax_long"), 10


def chained(fn: Callable[..., Tensor], copies: int) -> Callable[..., Tensor]:
    def chain(x: Tensor, *rest: Tensor) -> Tensor:
        for _ in range(copies):
            x = fn(x, *rest)
        return x

    return chain


def seconds(name: str, copies: int) -> float:
    workload = WORKLOADS[name]
    args: Sequence[Any] = workload.inputs(Draw("meta", 0))
    (program,) = trace(chained(workload.fn, copies), args, None).programs
    began = time.perf_counter()
    search(program, Setting(DEFAULT))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    times = {}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in parser.parse_args().names:
            times[name] = pool.apply(seconds, (name, 1))
            many = f", {COPIES} chained copies {pool.apply(seconds, (name, COPIES)):.2f} s" if name in CHAINED else ""
            print(f"{name}: {times[name]:.2f} s{many}", flush=True)
    print(
        f"{len(times)} functions: median {statistics.median(times.values()):.2f} s, worst {max(times.values()):.2f} s"
    )


if __name__ == "__main__":
    main()
