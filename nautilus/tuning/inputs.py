"""The arguments of each region, found by running what comes before it on copies of the caller's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nautilus.errors import Unsupported
from nautilus.ir.algebra import Call, Opaque, Program
from nautilus.ir.evaluate import Memory
from nautilus.ir.expr import Tensor
from nautilus.ir.space import Piece, Site, Space
from nautilus.tuning.machine import Function
from nautilus.tuning.tensors import copy_of

_HARMLESS = ("torch.ops.aten.", "torch.ops.prims.", "operator.", "math.")


def arguments(program: Program, memory: Memory) -> list[Any]:
    return [memory.value(value) for value in program.inputs]


def run_in(memory: Memory, program: Program, function: Function) -> None:
    for output, value in zip(program.outputs, function(*arguments(program, memory)), strict=True):
        assert isinstance(output, Tensor)
        memory.values[output.name] = value


def chained(signature: Program, stages: Sequence[tuple[Program, Function]], device: torch.device) -> Function:
    """The stages of a plan as one function."""

    def run(*args: Any) -> list[Any]:
        memory = Memory(signature.inputs, args, device)
        for program, function in stages:
            run_in(memory, program, function)
        return [memory.value(output) for output in signature.outputs]

    return run


def region_arguments(
    program: Program,
    pieces: Sequence[Piece],
    args: Sequence[Any],
    wanted: Collection[Space],
    function_of: Callable[[Space], Function],
    device: torch.device,
) -> Iterator[tuple[Space, list[Any]]]:
    """Each wanted space with the arguments of its first site. An input is copied when first used, and not before."""
    memory, waiting = Memory(program.inputs, args, device), set(wanted)
    memory.symbols = {**program.bucket.hints, **memory.symbols}
    theirs = {value.name for value in program.inputs}
    last_use = {tensor.name: place for place, piece in enumerate(pieces) for tensor in _reads(piece)}
    for place, piece in enumerate(pieces):
        names = {tensor.name for tensor in _reads(piece)}
        memory.values |= {name: copy_of(memory.values[name]) for name in names & theirs}
        theirs -= names
        if isinstance(piece, Site):
            _need_shapes(piece, memory)
            if piece.space in waiting:
                waiting.remove(piece.space)
                yield piece.space, arguments(piece.program, memory)
        if not waiting:
            return
        if isinstance(piece, Site):
            run_in(memory, piece.program, function_of(piece.space))
        elif isinstance(piece, Call):
            _call(piece, memory)
        else:
            memory.run(piece)
        for name in names:
            if last_use[name] == place:
                del memory.values[name]


def _reads(piece: Piece) -> list[Tensor]:
    return [v for v in piece.program.inputs if isinstance(v, Tensor)] if isinstance(piece, Site) else piece.reads


def _need_shapes(site: Site, memory: Memory) -> None:
    for tensor in _reads(site):
        if list(memory.value(tensor).shape) != memory.sizes(tensor.shape):
            raise Unsupported(f"the size of {tensor.name} is only known at run time")


def _call(call: Call, memory: Memory) -> None:
    """Run one of PyTorch's own operators. Any other may have effects, such as a collective, so it is only imitated."""
    opaque = any(isinstance(leaf, Opaque) for leaf in tree_leaves((call.function, call.args, call.kwargs)))
    if not opaque and str(call.function).startswith(_HARMLESS) and "_print" not in str(call.function):
        with torch.random.fork_rng([memory.device] if memory.device.type == "cuda" else []):
            memory.run(call)
        return
    generator = torch.Generator(memory.device).manual_seed(0)
    for tensor in call.writes:
        if tensor.on_host:
            memory.values[tensor.name] = torch.ones((), dtype=tensor.dtype, device="cpu")
            continue
        memory.allocate(tensor)
        flat = memory.flat(tensor)
        # As an integer each of these is 0, which is in range for any index.
        flat.copy_(torch.rand(flat.shape, generator=generator, device=flat.device) / 2)
