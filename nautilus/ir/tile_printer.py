"""Tile programs as text."""

from collections.abc import Iterator

from nautilus.ir.build import TRUE
from nautilus.ir.expr import Tensor
from nautilus.ir.printer import show, show_step, show_type
from nautilus.ir.tile import Allocate, Assign, Check, Enter, Kernel, Launch, Loop, Statement, Store, TileProgram, When


def show_kernel(kernel: Kernel) -> str:
    tensors = ", ".join(f"{tensor.name}: {show_type(tensor)}" for tensor in kernel.tensors)
    tiles = ", ".join(f"{axis.name}<{axis.size} by {tile}" for axis, tile in kernel.tiles.items())
    knobs = "".join(f", {name}={value}" for name, value in kernel.knobs.items())
    lines = [f"# {line}" for note in kernel.notes for line in note.splitlines()]
    lines += [f"{kernel.backend}, blocks={kernel.blocks}{knobs}", f"tiles {tiles}", *_lines(kernel.body)]
    return "\n    ".join([f"kernel {kernel.name}({tensors}):", *lines])


def _lines(body: tuple[Statement, ...]) -> Iterator[str]:
    for statement in body:
        match statement:
            case Enter(axis, start):
                yield f"enter {axis.name} at {show(start)}"
            case Assign(var, value):
                yield f"{var.name} = {show(value)}"
            case Store(tensor, offset, value, mask, scatter):
                condition = "" if mask is TRUE else f" if {show(mask)}"
                yield f"{'update ' if scatter else ''}{tensor.name}[@{show(offset)}{condition}] = {show(value)}"
            case Check(condition, message):
                yield f"check {show(condition)}, {message!r}"
            case Loop(axis, start, stop):
                yield f"for {axis.name} from {show(start)} to {show(stop)}:"
            case When(condition):
                yield f"if {show(condition)}:"
        if isinstance(statement, Loop | When):
            yield from (f"    {line}" for line in _lines(statement.body))


def show_tile_program(program: TileProgram) -> str:
    """Each distinct kernel, and then the host's steps."""
    inputs = ", ".join(f"{v.name}: {show_type(v)}" if isinstance(v, Tensor) else v.name for v in program.inputs)
    lines = [f"def {program.name}({inputs}):"]
    for step in program.steps:
        if isinstance(step, Allocate):
            lines.append(f"{step.tensor.name}: {show_type(step.tensor)} = allocate()")
        elif isinstance(step, Launch):
            lines.append(f"launch {step.kernel.name}({', '.join(tensor.name for tensor in step.tensors)})")
        else:
            lines += show_step(step)
    lines.append(f"return {', '.join(str(getattr(value, 'name', value)) for value in program.outputs)}")
    return "\n\n".join([*map(show_kernel, dict.fromkeys(program.kernels)), "\n    ".join(lines)])
