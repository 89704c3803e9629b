"""The stages in order: algebra, regions, rewrites, schedules, tuning, source."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nautilus import codegen, runtime
from nautilus.errors import NautilusError
from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.link import link
from nautilus.ir.space import Piece, Setting, Site, Space
from nautilus.ir.target import Target
from nautilus.options import Options
from nautilus.report import Compiled, Report, fallbacks_of
from nautilus.rewrites import variants
from nautilus.schedules import targets
from nautilus.schedules.regions import partition, region_key
from nautilus.schedules.search import explore
from nautilus.tuning.builds import Builder
from nautilus.tuning.modules import find_module, keep_module, module_key
from nautilus.tuning.pool import Inline

# z3 is not safe on two threads, and two tuners on one GPU would time each other.
_COMPILING = threading.RLock()


def search(program: Program, setting: Setting) -> list[Piece]:
    """The program as pieces in running order. Each distinct region is searched once."""
    spaces: dict[str, Space] = {}
    pieces: list[Piece] = []
    for part in partition(program):
        if not isinstance(part, Program):
            pieces.append(part)
            continue
        key = region_key(part)
        if key not in spaces:
            terms = [step.body for step in part.steps if isinstance(step, Definition | Update)]
            found, notes = variants(terms, part.bucket)
            spaces[key] = explore(part, found, setting, notes)
        pieces.append(Site(part, spaces[key]))
    return pieces


def setting_for(options: Options, target: Target) -> Setting:
    return Setting(target, options.backend, "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee")


def refuse_fallbacks(program: Program) -> None:
    for fallback in fallbacks_of(program.steps):
        raise NautilusError(f"strict=True, and an operator would fall back to PyTorch: {fallback}")


def schedule(program: Program, setting: Setting) -> Compiled:
    pieces = search(program, setting)
    spaces = dict.fromkeys(piece.space for piece in pieces if isinstance(piece, Site))
    decisions = Builder(setting.target, Inline()).model_picks(spaces)
    return Compiled(program, pieces, decisions, link(program, pieces, decisions))


def compile_program(program: Program, options: Options, args: Sequence[Any]) -> Callable[..., Any]:
    """A function that takes arguments like `args` and gives the program's outputs."""
    if options.strict:
        refuse_fallbacks(program)
    device = next((arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda), torch.device("cuda"))
    setting = setting_for(options, targets.DEFAULT if options.interpret else targets.of_device(device))
    with _COMPILING:
        key = module_key(program, setting, "interpreter" if options.interpret else torch.cuda.get_device_name(device))
        source = find_module(key, "none")
        if source is None:
            source = codegen.module_source(schedule(program, setting).linked, options.interpret)
            keep_module(key, "none", source)
        return runtime.load(source, program.name, options.interpret)


def explain_programs(programs: Sequence[Program], options: Options, target: Target | str | None = None) -> Report:
    """What would run on `target`, which is by default this machine's GPU or else an H100. Nothing is run."""
    target = find_target(target)
    for program in programs if options.strict else ():
        refuse_fallbacks(program)
    with _COMPILING:
        return Report.of([schedule(program, setting_for(options, target)) for program in programs], target.name)


def find_target(target: Target | str | None) -> Target:
    if target is None:
        return targets.of_device(torch.device("cuda")) if torch.cuda.is_available() else targets.DEFAULT
    return targets.named(target) if isinstance(target, str) else target
