"""When the host's temporaries die, and how much memory they take at once."""

from nautilus.ir.algebra import View
from nautilus.ir.expr import Tensor
from nautilus.ir.tile import HostStep, Launch, TileProgram


def _touched(step: HostStep) -> list[Tensor]:
    return list(step.tensors) if isinstance(step, Launch) else [*step.reads, *step.writes]


def deaths(program: TileProgram) -> list[list[Tensor]]:
    """For each step, the temporaries that nothing after it uses."""
    needed = {value for value in (*program.inputs, *program.outputs) if isinstance(value, Tensor)}
    dying = []
    for step in reversed(program.steps):
        dying.append([tensor for tensor in dict.fromkeys(_touched(step)) if tensor not in needed])
        needed.update(dying[-1])
    return dying[::-1]


def owners(program: TileProgram) -> dict[Tensor, Tensor]:
    """For each view, the tensor whose memory it is."""
    found: dict[Tensor, Tensor] = {}
    for step in program.steps:
        if isinstance(step, View):
            found[step.tensor] = found.get(step.base, step.base)
    return found


def scratch_bytes(program: TileProgram) -> int:
    """The peak of memory beyond the inputs and outputs, at the bucket's typical sizes."""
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
