"""Whole models, changing lengths, host time and float32 layers, against Inductor and eager. Needs a GPU.

    python -m benchmarks.models [--peers inductor,max-autotune] [--layers N] [--out FILE] PART ...

decode_b1 decode_b8 prefill bert vit resnet
         One step in bf16 under a CUDA graph: its time, its peak memory and the cold compile.
lengths  200 lengths through one attention: the searches, and the speed beside kernels tuned for the exact length.
host     The host's time for a call of a small function.
float32  Eight linear layers with epilogues, at 1024 x 8192 x 8192.

Nautilus starts from an empty cache. max-autotune takes minutes for each model, so it runs only when named.
"""

import argparse
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import nautilus
from benchmarks.accuracy import judge
from benchmarks.measure import ROUND_US, ROUNDS, Inputs, Kernel, captured, peak_bytes, replay_us
from benchmarks.model_cases import CASES, EPILOGUES, Case, LinearThen
from benchmarks.suite import causal_attention, qkv
from benchmarks.workload import Draw
from nautilus import pipeline

Row = dict[str, Any]
DEVICE, FEATURES = "cuda", 8192
LENGTHS, EXACT_LENGTHS = range(300, 4096, 19), (680, 1440, 3150)
SMALL_FUNCTION = Path(__file__).parent.parent / "examples" / "add_rmsnorm.py"
COMPILERS: dict[str, Callable[[Kernel], Kernel]] = {
    "nautilus": partial(torch.compile, backend="nautilus", dynamic=False),
    "inductor": partial(torch.compile, dynamic=False),
    "max-autotune": partial(torch.compile, dynamic=False, mode="max-autotune-no-cudagraphs"),
}


def raced(kernels: Mapping[str, Kernel], args: Inputs) -> dict[str, float]:
    """The median time of each under a CUDA graph, taking turns in shuffled order."""
    graphs = {name: captured(kernel, [args])[0] for name, kernel in kernels.items()}
    repeats = {name: int(ROUND_US / replay_us(graph, 1)) + 1 for name, graph in graphs.items()}
    rounds = [
        {name: replay_us(graphs[name], repeats[name]) for name in random.sample(list(graphs), len(graphs))}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(one[name] for one in rounds) for name in graphs}


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def from_the_start(case: Case, step: Kernel, *args: torch.Tensor) -> Any:
    case.rewind()
    return step(*args)


def model(name: str, options: argparse.Namespace) -> Iterator[Row]:
    settings = {"num_hidden_layers": options.layers} if options.layers and name != "resnet" else {}
    case, wide = (CASES[name](DEVICE, dtype, **settings) for dtype in (torch.bfloat16, torch.float32))
    wide.model.load_state_dict(case.model.state_dict())
    eager, exact = case.step(*case.args), wide.step(*wide.args)
    del wide
    kernels, results = {}, {}
    for contender in ("nautilus", *options.peers.split(",")):
        kernels[contender] = partial(from_the_start, case, COMPILERS[contender](case.step))
        call = partial(kernels[contender], *case.args)
        results[contender] = {"compile_s": seconds_of(call), **judge(call(), eager, exact)}
        results[contender]["peak_mb"] = peak_bytes(call) / 1e6
    times = raced(kernels, case.args)
    ratio = min(us for contender, us in times.items() if contender != "nautilus") / times["nautilus"]
    yield {"speedup": ratio, **{contender: {"us": times[contender], **found} for contender, found in results.items()}}


def lengths(options: argparse.Namespace) -> Iterator[Row]:
    def inputs(length: int) -> Inputs:
        return qkv(2, 16, 16, length, length, 128)(Draw(DEVICE, 0))

    general = nautilus.compile(causal_attention, strict=True)
    with mock.patch.object(pipeline, "explore", wraps=pipeline.explore) as search:
        shuffled = random.Random(0).sample(LENGTHS, len(LENGTHS))
        waits = [seconds_of(partial(general, *inputs(length))) for length in shuffled]
    slow = [wait for wait in waits if wait > 0.5]
    yield {"lengths": len(waits), "searches": search.call_count, "slow_calls": len(slow), "compile_s": sum(slow)}
    for length in EXACT_LENGTHS:
        args, exact = inputs(length), nautilus.compile(causal_attention, strict=True, dynamic=False)
        right = judge(general(*args), causal_attention(*args), causal_attention(*(arg.float() for arg in args)))
        times = raced({"general_us": general, "exact_us": exact}, args)
        yield {"length": length, **times, "slower_by": times["general_us"] / times["exact_us"] - 1, **right}


def host(options: argparse.Namespace) -> Iterator[Row]:
    name, draw, calls = SMALL_FUNCTION.stem, Draw(DEVICE, 0), 300
    function, args = (
        runpy.run_path(str(SMALL_FUNCTION))[name],
        (draw.normal(8, 256), draw.normal(8, 256), draw.normal(256)),
    )
    folder = Path(os.environ["NAUTILUS_CACHE_DIR"]).parent / "kernels"
    inputs = [word for arg in args for word in ("--input", f"bf16{list(arg.shape)}")]
    command = [sys.executable, "-m", "nautilus", "search", str(SMALL_FUNCTION), *inputs, "--effort", "none"]
    subprocess.run([*command, "--out", str(folder)], check=True, stdout=subprocess.DEVNULL)
    sys.path.append(str(folder))
    kernels = {
        "inductor": torch.compile(function),
        "decorated": nautilus.compile(function, effort="none", strict=True),
        "decorated_triton": nautilus.compile(function, effort="none", strict=True, backend="triton"),
        "file": getattr(__import__(name), name),
    }

    def host_us(kernel: Kernel) -> float:
        torch.cuda.synchronize()  # so that the queue never fills
        began = time.perf_counter()
        for _ in range(calls):
            kernel(*args)
        return (time.perf_counter() - began) / calls * 1e6

    rounds = [{contender: host_us(kernel) for contender, kernel in kernels.items()} for _ in range(15)]
    yield {f"{contender}_us": statistics.median(one[contender] for one in rounds) for contender in kernels}


def float32(options: argparse.Namespace) -> Iterator[Row]:
    x = Draw(DEVICE, 0).normal(FEATURES // 8, FEATURES, dtype=torch.float32)
    for name, epilogue in EPILOGUES.items():
        with torch.device(DEVICE):
            layer = LinearThen(FEATURES, epilogue)
        compiled = nautilus.compile(layer, strict=True)
        close = torch.allclose(compiled(x), layer(x), rtol=1e-4, atol=1e-4)
        times = raced({"eager_us": layer, "nautilus_us": compiled}, (x,))
        yield {"epilogue": name, "speedup": times["eager_us"] / times["nautilus_us"], **times, "close": close}


PARTS = {**{name: partial(model, name) for name in CASES}, "lengths": lengths, "host": host, "float32": float32}


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {shown(item)}" for key, item in value.items()) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--peers", default="inductor")
    parser.add_argument("--layers", type=int, help="fewer layers than the transformers have")
    parser.add_argument("--out", type=Path, help="append one JSON line a result")
    options, failed = parser.parse_args(), False
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(machine)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {"NAUTILUS_CACHE_DIR": f"{folder}/nautilus", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for part in options.parts:
            try:
                for row in PARTS[part](options):
                    print(part, shown(row), flush=True)
                    if options.out:
                        with options.out.open("a") as lines:
                            lines.write(json.dumps({"part": part, **machine, **row}) + "\n")
            except Exception:  # the other parts can still be measured
                traceback.print_exc()
                failed = True
            torch.compiler.reset()
            torch.cuda.empty_cache()
    sys.exit(failed)


if __name__ == "__main__":
    main()
