"""The stages in order: algebra, regions, rewrites, schedules, tuning, source."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nautilus import codegen, runtime
from nautilus.errors import NautilusError, NonePassed
from nautilus.ir.algebra import Call, Definition, Program, Update, View
from nautilus.ir.expr import Reduce, walk
from nautilus.ir.link import link
from nautilus.ir.space import Piece, Setting, Site, Space
from nautilus.ir.target import Target
from nautilus.options import Options
from nautilus.report import Compiled, Report, fallbacks_of
from nautilus.rewrites import variants
from nautilus.schedules import targets
from nautilus.schedules.batches import in_batches
from nautilus.schedules.crossing import crossed
from nautilus.schedules.joining import laid_out_for_joining
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import partition, region_key
from nautilus.schedules.resizing import space_at_any_size
from nautilus.schedules.search import explore
from nautilus.tuning.builds import Builder
from nautilus.tuning.efforts import EFFORTS
from nautilus.tuning.known import decide_untimed
from nautilus.tuning.ledger import Ledger
from nautilus.tuning.machine import Gpu, Machine
from nautilus.tuning.modules import find_module, keep_module, module_key
from nautilus.tuning.pool import Inline, shared_pool
from nautilus.tuning.records import Records
from nautilus.tuning.tuner import Control, Tuner

log = logging.getLogger("nautilus.tuning")
NO_GPU, MOST_REGIONS_BUILT_INLINE, MOST_AXES_BATCHED = "no GPU", 4, 2

# z3 is not safe on two threads, and two tuners on one GPU would time each other.
_COMPILING = threading.RLock()


def search(program: Program, setting: Setting) -> list[Piece]:
    """The program as pieces in running order. Each distinct region is searched once."""

    def searched(region: Program) -> Space:
        terms = [step.body for step in region.steps if isinstance(step, Definition | Update)]
        found, notes = variants(terms, region.bucket)
        return explore(region, found, setting, notes)

    def placed(parts: Iterable[Program | View | Call], depth: int) -> Iterator[Piece]:
        for part in parts:
            if not isinstance(part, Program):
                yield part
                continue
            key = region_key(part)
            if key not in spaces:
                spaces[key] = space_at_any_size(part, setting, searched) if program.bucket.hints else searched(part)
            batches = in_batches(part, spaces[key]) if depth < MOST_AXES_BATCHED else None
            yield from placed(batches, depth + 1) if batches else [Site(part, spaces[key])]

    spaces: dict[str, Space] = {}
    return list(placed(laid_out_for_joining(crossed(partition(program), program), program), 0))


def setting_for(options: Options, target: Target) -> Setting:
    backend = "triton" if options.interpret else options.backend  # only Triton has an interpreter
    return Setting(target, backend, "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee")


def device_of(args: Sequence[Any]) -> torch.device:
    return next((arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda), torch.device("cuda"))


def refuse_fallbacks(program: Program) -> None:
    for fallback in fallbacks_of(program.steps):
        raise NautilusError(f"strict=True, and an operator would fall back to PyTorch: {fallback}")


def untimed(program: Program, setting: Setting, gpu: str) -> Compiled:
    """With the winners on record for `gpu`, and elsewhere the cost model's picks. Nothing is run."""
    with _COMPILING:
        pieces = search(program, setting)
        many = len({piece.space for piece in pieces if isinstance(piece, Site)}) > MOST_REGIONS_BUILT_INLINE
        builder = Builder(setting.target, shared_pool() if many and gpu != NO_GPU else Inline())
        decisions = decide_untimed(pieces, builder, Records(gpu, setting))
        return Compiled(program, pieces, decisions, link(program, pieces, decisions))


def tuned(
    program: Program, setting: Setting, args: Sequence[Any], machine: Machine, effort: str, control: Control
) -> tuple[Compiled, bool]:
    """Tuned on copies of `args`, and whether the effort was spent in full."""
    with _COMPILING:
        began = machine.now()
        control = replace(control, began=control.began or began)
        builder = Builder(setting.target, shared_pool())  # its workers start up during the search
        pieces = search(program, setting)
        log.debug("%s: searched in %.2f s", program.name, machine.now() - began)
        tuner = Tuner(pieces, builder, machine, Records(machine.name, setting), EFFORTS[effort], control)
        try:
            decisions = tuner.run(program, args)
            return Compiled(program, pieces, decisions, link(program, pieces, decisions)), tuner.complete
        except NonePassed:
            if not (setting.products == "ieee" and setting.parts and _multiplies_float32(program)):
                raise
        log.warning("%s is tuned again, with plain float32 products", program.name)
        afresh = replace(control, began=None, ledger=Ledger())
        return tuned(program, replace(setting, parts=False), args, machine, effort, afresh)


def _multiplies_float32(program: Program) -> bool:
    nodes = walk(*(step.body for step in program.steps if isinstance(step, Definition | Update)))
    sums = (node for node in nodes if isinstance(node, Reduce) and is_contraction(node))
    return any((node.operands or node.dtype) == torch.float32 for node in sums)


def compile_program(program: Program, options: Options, args: Sequence[Any]) -> Callable[..., Any]:
    """A function that takes arguments like `args` and gives the program's outputs."""
    if options.strict:
        refuse_fallbacks(program)
    device = device_of(args)
    gpu = None if options.interpret else Gpu(device)
    setting = setting_for(options, targets.of_device(device) if gpu else targets.DEFAULT)
    effort = options.effort if gpu and not torch.cuda.is_current_stream_capturing() else "none"
    with _COMPILING:
        key = module_key(program, setting, gpu.name if gpu else NO_GPU)
        source = find_module(key, effort)
        if source is None:
            if gpu and effort != "none":
                compiled, complete = tuned(program, setting, args, gpu, effort, Control())
            else:
                compiled, complete = untimed(program, setting, gpu.name if gpu else NO_GPU), True
            source = codegen.module_source(compiled.linked, options.interpret)
            keep_module(key, effort if complete else "none", source)
    return runtime.load(source, program.name, options.interpret)


def explain_programs(programs: Sequence[Program], options: Options, target: Target | str | None = None) -> Report:
    """What would run on `target`, which is by default this machine's GPU or else an H100. Nothing is run."""
    for program in programs if options.strict else ():
        refuse_fallbacks(program)
    target = find_target(target)
    parts = [untimed(program, setting_for(options, target), gpu_of(target)) for program in programs]
    return Report.of(parts, target.name)


def find_target(wanted: Target | str | None) -> Target:
    """This machine's own GPU, if it is of the wanted kind or none is named."""
    target = targets.named(wanted) if isinstance(wanted, str) else wanted
    own = _own_target()
    return own if own and (target is None or target.name == own.name) else target or targets.DEFAULT


def gpu_of(target: Target) -> str:
    """The name of the GPU on which kernels for `target` can run here, or NO_GPU."""
    return torch.cuda.get_device_name() if target == _own_target() else NO_GPU


def _own_target() -> Target | None:
    usable = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    return targets.of_device(torch.device("cuda")) if usable else None
