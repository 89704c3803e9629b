"""Finished modules in the cache, so that a second process searches nothing. They are never exported or imported."""

from nautilus.ir.algebra import Call, Definition, Program, Step, Update
from nautilus.ir.printer import show_program
from nautilus.ir.space import Setting
from nautilus.tuning.efforts import serving
from nautilus.tuning.store import Shelf, digest, toolchain


def _unprinted(step: Step) -> object:
    """What the printer leaves out of a step."""
    if isinstance(step, Call):
        return step.args, step.kwargs, step.results
    if isinstance(step, Update):
        return [part.order for part in (step.body, step.mask, *step.index)]
    return step.body.order if isinstance(step, Definition) else None


def module_key(program: Program, setting: Setting, gpu: str) -> str:
    symbols = [(s.name, s.is_positive, s.is_nonnegative, hint) for s, hint in program.bucket.hints.items()]
    details = [type(value).__name__ for value in program.inputs], [_unprinted(step) for step in program.steps]
    return digest(show_program(program), details, program.outputs, sorted(symbols), setting, gpu, toolchain())


def find_module(key: str, effort: str) -> str | None:
    shelf = Shelf("modules")
    for spent in serving(effort):
        match shelf.read(f"{key}-{spent}"):
            case {"source": str(source), "digest": stated} if stated == digest(key, source):
                return source
    return None


def keep_module(key: str, effort: str, source: str) -> None:
    Shelf("modules").write(f"{key}-{effort}", {"source": source, "digest": digest(key, source)})
