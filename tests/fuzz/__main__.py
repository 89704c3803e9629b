"""The long mode: python -m tests.fuzz --programs 5000 --processes 8 [--gpu]"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.fuzz.checks import BACKENDS, check_compiled, check_off_gpu
from tests.fuzz.strategies import programs

BATCH = 200


def distinct_programs(start):
    """No two with the same source. Hypothesis begins with the simplest and varies its finds, so some are left out."""
    sources = set()
    for batch in count():
        drawn = []

        @seed(f"{start} {batch}")
        @settings(max_examples=BATCH, phases=[Phase.generate], database=None, deadline=None)
        @given(programs())
        def collect(program):
            drawn.append(program)  # noqa: B023

        collect()
        for program in drawn:
            if program.source not in sources:
                sources.add(program.source)
                yield program


def work(options, deadline, worker):
    """How many programs this process checked, and how many of them failed."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*degrees of freedom")
    settings.register_profile("long", suppress_health_check=list(HealthCheck))
    settings.load_profile("long")
    checked = failed = 0
    share = range(worker, options.programs, options.processes)
    for number, program in zip(share, distinct_programs(f"{options.seed} {worker}"), strict=False):
        if time.time() > deadline:
            break
        try:
            if options.gpu:
                check_compiled(program, BACKENDS[checked % len(BACKENDS)])
            else:
                check_off_gpu(program, options.emulate)
        except Exception:
            failed += 1
            print(f"\nFAILED program {number}\n{program!r}\n{traceback.format_exc(limit=-4)}", flush=True)
        checked += 1
        if checked % 100 == 0:
            print(f"process {worker}: {checked} checked, {failed} failed", flush=True)
    return checked, failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Check random programs against eager.")
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--gpu", action="store_true", help=f"compile for the GPU, with backends {BACKENDS} in turn")
    parser.add_argument("--emulate", action="store_true", help="run the CUDA generator's code on emulated hardware")
    options = parser.parse_args()
    began = time.time()
    # Nothing has touched the GPU yet, so the workers can inherit the slow imports.
    pool = ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork"))
    with tempfile.TemporaryDirectory() as cache, pool:
        os.environ["NAUTILUS_CACHE_DIR"] = cache
        counts = list(pool.map(partial(work, options, began + options.seconds), range(options.processes)))
    checked, failed = map(sum, zip(*counts, strict=True))
    print(f"{checked} programs checked in {time.time() - began:.0f} s, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
