"""What a first call costs at each effort, what a second process costs, and how fast kernel files run. Needs a GPU.

    python -m benchmarks.first_call [--efforts none,quick] [--parts efforts,second,files] [--folder DIR] [NAME ...]

efforts  One process an effort, with empty caches: the seconds of each first call, and the speed that results.
second   A new process on the last effort's caches: its first calls, and how often it searched. It also writes each
         kernel file, and times it in turns with the decorator.
files    Those files, in a process that cannot import Nautilus.

Later parts use what earlier ones left in `--folder`, so they can be run on their own.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

ONE_OF_EACH_FAMILY = [
    "attn_causal_gqa",
    "decode_gqa_b1",
    "rmsnorm_linear",
    "linear_gelu",
    "add_rmsnorm",
    "nearest_centroid",
    "train_layer_norm",
]
Row = dict[str, Any]


def kernel_of(folder: Path, name: str) -> Callable[..., Any]:
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    return getattr(importlib.import_module(f"found_kernels.{name}"), name)


def measured(part: str, name: str, folder: Path, effort: str, backend: str) -> Row:
    from benchmarks.measure import measure
    from benchmarks.suite import WORKLOADS
    from benchmarks.ways import write_kernel

    workload, row = WORKLOADS[name], {"part": part, "name": name, "effort": effort}

    def decorator() -> Callable[..., Any]:
        return importlib.import_module("nautilus").compile(workload.fn, effort=effort, backend=backend)

    def fresh_file() -> Callable[..., Any]:
        row["searches"] = searching.call_count  # the decorator has had its first call
        address = f"benchmarks.suite:{name}"
        _, row["generators"] = write_kernel(folder, address, workload.backward, effort=effort, backend=backend)
        return kernel_of(folder, name)

    def results(**contenders: Callable[[], Callable[..., Any]]) -> Row:
        found = measure(replace(workload, libraries=contenders), ["libraries"])["contenders"]
        return row | found

    if part == "efforts":
        return results(decorator=decorator)
    if part == "files":
        return results(file=lambda: kernel_of(folder, name))
    from unittest import mock

    from nautilus import pipeline

    with mock.patch.object(pipeline, "search", wraps=pipeline.search) as searching:
        return results(decorator=decorator, file=fresh_file)


def cell(result: Row) -> str:
    if "us" not in result:
        return result["failed"]
    return f"{result['first_call_s']:.1f} s, {result['us']:.1f} us" + " WRONG" * (not result["right"])


def child(part: str, options: argparse.Namespace) -> None:
    if part == "files":
        sys.modules["nautilus"] = None  # which makes any import of it fail
    import torch

    for name in options.names:
        row = measured(part, name, options.folder, options.efforts, options.backend)
        shown = (f"{key} {cell(value) if isinstance(value, dict) else value}" for key, value in list(row.items())[2:])
        print(f"{part} {name}:", " | ".join(shown), flush=True)
        with (options.folder / "results.jsonl").open("a") as lines:
            lines.write(json.dumps(row) + "\n")
        torch.compiler.reset()
        torch.cuda.empty_cache()


def start(part: str, effort: str, options: argparse.Namespace) -> None:
    for names in [[name] for name in options.names] if options.apart else [options.names]:
        caches = options.folder / "-".join(["caches", effort, *names[: options.apart]])
        if part == "efforts" and caches.exists():
            raise SystemExit(f"{caches} is not empty, so this would be no first call")
        places = {"NAUTILUS_CACHE_DIR": str(caches / "nautilus"), "TRITON_CACHE_DIR": str(caches / "triton")}
        settings = ["--child", part, "--efforts", effort, "--backend", options.backend, "--folder", str(options.folder)]
        subprocess.run([sys.executable, "-m", __spec__.name, *settings, *names], env=os.environ | places, check=False)


def summarise(rows: list[Row], efforts: list[str]) -> None:
    def column(part: str, effort: str, contender: str, figure: str) -> dict[str, float]:
        mine = (row for row in rows if (row["part"], row["effort"]) == (part, effort))
        return {row["name"]: row[contender][figure] for row in mine if row.get(contender, {}).get("right")}

    def ratios(above: dict[str, float], below: dict[str, float]) -> list[float]:
        return [above[name] / below[name] for name in above.keys() & below.keys()]

    last = efforts[-1]
    for part, effort in [*(("efforts", effort) for effort in efforts), ("second", last)]:
        seconds = list(column(part, effort, "decorator", "first_call_s").values())
        speeds = ratios(column("efforts", last, "decorator", "us"), column(part, effort, "decorator", "us"))
        if speeds:
            print(
                f"{part} at {effort}, over the {len(seconds)} that were right: median first call "
                f"{statistics.median(seconds):.1f} s, {statistics.geometric_mean(speeds):.1%} of the speed at {last}"
            )
    for part in ("second", "files"):
        if times := ratios(column(part, last, "file", "us"), column("second", last, "decorator", "us")):
            print(
                f"{part}: {len(times)} kernel files take {min(times):.3f} to {max(times):.3f} of the decorator's time"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=ONE_OF_EACH_FAMILY)
    parser.add_argument("--efforts", default="none,quick")
    parser.add_argument("--parts", default="efforts,second,files")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--apart", action="store_true", help="a new process and empty caches for each workload")
    parser.add_argument("--folder", type=Path, help="for the caches, the kernel files and results.jsonl")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(options.child, options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        options.folder, efforts = (options.folder or Path(scratch)).absolute(), options.efforts.split(",")
        options.folder.mkdir(parents=True, exist_ok=True)
        (results := options.folder / "results.jsonl").touch()
        for part in options.parts.split(","):
            for effort in efforts if part == "efforts" else efforts[-1:]:
                start(part, effort, options)
        summarise([json.loads(line) for line in results.read_text().splitlines()], efforts)


if __name__ == "__main__":
    main()
