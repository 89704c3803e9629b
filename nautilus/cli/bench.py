"""`nautilus bench`: a spec against eager, Inductor and the floor, and a judge for kernels from anywhere."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.table import Table
from rich.text import Text
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from nautilus import api, pipeline
from nautilus.cli.judge import Truth
from nautilus.cli.spec import Case, Spec, find_function, import_file, split_address, users_code
from nautilus.errors import NautilusError
from nautilus.options import Options
from nautilus.tuning.machine import Function, Gpu, Timer, race
from nautilus.tuning.tensors import Draws, Poisoned, copy_of, memory_of

ROUNDS = 7


@dataclass
class Row:
    name: str
    complaint: str | None = None
    us: float | None = None
    below_floor: bool = False


@dataclass(frozen=True)
class Results:
    gpu: str | None
    floor_us: float | None
    rows: list[Row]

    @property
    def status(self) -> int:
        """1 if the last contender, which is the one on trial, is wrong."""
        return int(self.rows[-1].complaint is not None)

    def table(self) -> Table:
        title = f"{self.gpu}: the floor is {self.floor_us:.1f} µs" if self.gpu else "No GPU, so nothing was timed"
        table = Table("", "µs", "over eager", "× floor", "verdict", box=None, title=title, title_justify="left")
        eager = self.rows[0].us
        for row in self.rows:
            ratios = [eager / row.us, row.us / self.floor_us] if row.us and eager and self.floor_us else [None, None]
            figures = ("-" if figure is None else f"{figure:.2f}" for figure in (row.us, *ratios))
            verdict = f"WRONG: {row.complaint}" if row.complaint else "right"
            table.add_row(row.name, *figures, Text(verdict + ", but BELOW THE FLOOR" * row.below_floor))
        return table


def bench(spec: Spec, options: Options, kernel: str | None) -> Results:
    target = pipeline.find_target(None)
    gpu = Gpu(torch.device("cuda")) if pipeline.gpu_of(target) != pipeline.NO_GPU else None
    if not gpu and kernel is None:
        raise NautilusError("bench needs a CUDA GPU; without one it can only judge a --kernel that runs on the CPU")
    device = "cuda" if gpu else "cpu"
    case = spec.case(device)
    contenders: dict[str, Function] = {"eager": case.function}
    if gpu:
        contenders["inductor"] = torch.compile(case.function, dynamic=False)
        contenders["nautilus"] = api.compile(case.function, **vars(options))
    if kernel is not None:
        contenders["kernel"] = _load_kernel(kernel, spec, case, device)
    rows = [Row(name) for name in contenders]
    with torch.no_grad():
        _judge(spec, case, list(zip(rows, contenders.values(), strict=True))[1:])
        if not gpu:
            return Results(None, None, rows)
        floor = pipeline.explain_programs(spec.trace(case, named_sizes=False).programs, options, target).floor_us
        time_rows(gpu, case, list(zip(rows, contenders.values(), strict=True)), floor)
    return Results(gpu.name, floor, rows)


def _load_kernel(address: str, spec: Spec, case: Case, device: str) -> Function:
    path, name = split_address(address)
    module = import_file(path)
    name = name or next((each for each in (spec.name, "ModelNew") if hasattr(module, each)), None)
    found: Function = getattr(module, name, None) if name and hasattr(module, name) else find_function(module, name)[1]  # type: ignore[assignment]
    if isinstance(found, type):
        made = spec.case(device, subject=found)  # from the same seed, which serves weights under other names
        with users_code(path):
            for key in made.state.keys() & case.state.keys():
                made.state[key].copy_(case.state[key])
        return made.function
    takes_state = isinstance(case.function, torch.nn.Module) and "state" in inspect.signature(found).parameters
    return partial(found, state=case.state) if takes_state else found


def _judge(spec: Spec, case: Case, entrants: list[tuple[Row, Function]]) -> None:
    """Each gets the same tensors again with new values in them, so an answer that it remembers is a wrong one."""
    leaves, structure = tree_flatten(case.args)
    floating = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    draws, args = Draws(leaves, floating), tree_map(copy_of, case.args)
    for kind in ("the spec's", *draws):
        values = leaves if kind == "the spec's" else draws[kind]  # type: ignore[index]
        with users_code(spec.path):
            truth = Truth.of(Case(case.function, structure.unflatten(values)))
        for row, function in entrants:
            for held, value in zip(tree_leaves(args), values, strict=True):
                if isinstance(held, torch.Tensor):
                    memory_of(held).copy_(memory_of(value))
            if not row.complaint and (found := _complaint(row.name, function, args, truth)):
                row.complaint = f"{found}, on {kind} inputs"


def _complaint(name: str, function: Callable[..., Any], args: list[Any], truth: Truth) -> str | None:
    try:
        if name != "kernel":  # Dynamo would trace the poison into its graph
            return truth.complaint(function(*args), args)
        with Poisoned():
            results = function(*args)
        return truth.complaint(results, args)
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def time_rows(gpu: Gpu, case: Case, entrants: list[tuple[Row, Function]], floor_us: float) -> None:
    leaves, structure = tree_flatten(tree_map(copy_of, case.args))
    timers: list[tuple[Row, Timer]] = []
    with gpu.session():
        for row, function in entrants:
            try:
                (timer,) = gpu.timers([lambda *flat, f=function: f(*structure.unflatten(flat))], leaves, floor_us)
                timers.append((row, timer))
            except Exception as error:
                row.complaint = row.complaint or f"it cannot run in a CUDA graph: {str(error).partition(chr(10))[0]}"
        for (row, _), us in zip(
            timers, race(gpu, [timer for _, timer in timers], ROUNDS) if timers else (), strict=True
        ):
            row.us, row.below_floor = us, us < floor_us
