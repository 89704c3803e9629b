"""When the host's tensors die, which of them can be written over, and how much memory they take at once."""

from dataclasses import replace
from itertools import pairwise

from nautilus.ir.algebra import Call, View
from nautilus.ir.expr import Axis, Const, Fetch, Map, Tensor, walk
from nautilus.ir.tile import Allocate, Assign, Enter, HostStep, Inside, Launch, Store, TileProgram, Var


def _touched(step: HostStep) -> list[Tensor]:
    return list(step.tensors) if isinstance(step, Launch) else [*step.reads, *step.writes]


def deaths(program: TileProgram) -> list[list[Tensor]]:
    """For each step, the tensors that nothing after it uses.

    An input is among them while there is more to allocate, since the caller may have given it up.
    """
    needed, inputs = {value for value in program.outputs if isinstance(value, Tensor)}, set(program.inputs)
    dying, allocates = [], False
    for step in reversed(program.steps):
        last_used = [tensor for tensor in dict.fromkeys(_touched(step)) if tensor not in needed]
        dying.append([tensor for tensor in last_used if allocates or tensor not in inputs])
        needed.update(last_used)
        allocates |= isinstance(step, Allocate | Call)
    return dying[::-1]


def with_reuse(program: TileProgram) -> TileProgram:
    """The program with elementwise kernels writing over a temporary that they are the last to read."""
    steps, owner = list(program.steps), owners(program)
    last_use = {owner.get(tensor, tensor): at for at, step in enumerate(steps) for tensor in _touched(step)}
    # A call that was not chosen on merit may keep its arguments, or return them.
    foreign = [t for step in steps if isinstance(step, Call) and step.reason is not None for t in _touched(step)]
    kept = {
        owner.get(value, value) for value in (*program.inputs, *program.outputs, *foreign) if isinstance(value, Tensor)
    }
    for at, (step, following) in enumerate(pairwise(program.steps)):
        if isinstance(step, Allocate) and isinstance(following, Launch):
            for tensor in _read_where_written(following, step.tensor):
                alone = tensor not in map(owner.get, following.tensors)
                if tensor not in kept and tensor not in owner and alone and last_use[tensor] == at + 1:
                    steps[at] = View(step.tensor, tensor)
    return replace(program, steps=tuple(steps))


def _read_where_written(launch: Launch, result: Tensor) -> list[Tensor]:
    """The tensors laid out like `result` of which an elementwise kernel reads only the element that it writes."""
    *opening, store = launch.kernel.body or [None]
    if not isinstance(store, Store) or launch.writes != [result] or store.scatter:
        return []
    values = [s.start if isinstance(s, Enter) else s.value for s in opening if isinstance(s, Enter | Assign)]
    if len(values) < len(opening):
        return []
    nodes = list(walk(*values, store.offset, store.value, store.mask))
    if not all(isinstance(node, Const | Axis | Var | Inside | Map | Fetch) for node in nodes):
        return []  # lanes exchange values
    elsewhere = {node.tensor for node in nodes if isinstance(node, Fetch) and node.offset is not store.offset}
    return [
        actual
        for formal, actual in zip(launch.kernel.tensors, launch.tensors, strict=True)
        if formal not in elsewhere and actual != result and replace(actual, name=result.name) == result
    ]


def owners(program: TileProgram) -> dict[Tensor, Tensor]:
    """For each view, the tensor whose memory it is."""
    found: dict[Tensor, Tensor] = {}
    for step in program.steps:
        if isinstance(step, View):
            found[step.tensor] = found.get(step.base, step.base)
    return found


def scratch_bytes(program: TileProgram) -> int:
    """The peak of memory beyond the inputs and outputs, at the bucket's typical sizes."""
    program = with_reuse(program)
    owner = owners(program)
    kept = {owner.get(value, value) for value in (*program.inputs, *program.outputs) if isinstance(value, Tensor)}
    live: set[Tensor] = set()
    peak = 0
    for step, dying in zip(program.steps, deaths(program), strict=True):
        live.update(tensor for tensor in _touched(step) if not tensor.on_host)
        held = {owner.get(tensor, tensor) for tensor in live} - kept
        peak = max(peak, sum(program.bucket.typical(tensor.span) * tensor.dtype.itemsize for tensor in held))
        live.difference_update(dying)
    return peak
