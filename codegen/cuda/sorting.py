"""The best of a row's keys, by a bitonic network over one warp's lanes and registers."""

from typing import TYPE_CHECKING

from nautilus.codegen.cuda.forms import Form, Slot, Spread
from nautilus.codegen.cuda.loads import LANES
from nautilus.errors import Unsupported
from nautilus.ir.expr import Const
from nautilus.ir.ops import identity
from nautilus.ir.tile import Assign, Best, Kernel, Var, statements

if TYPE_CHECKING:
    from nautilus.codegen.cuda.registers import RegisterWriter

_ALL_LANES = Spread(tuple(range(LANES.bit_length() - 1)))


def scratch_bytes(kernel: Kernel) -> int:
    """The shared memory that each warp needs."""
    sorts = (s.value for s in statements(kernel.body) if isinstance(s, Assign) and isinstance(s.value, Best))
    return max((max(kernel.tiles[node.rank], LANES) * node.dtype.itemsize for node in sorts), default=0)


def best(out: "RegisterWriter", var: Var, node: Best, form: Form, is_new: bool) -> None:
    """The keys that may be among the best are gathered into a batch that lies as the result does, which is sorted."""
    (keys, onto), ranks, kind = node.args, out.kernel.tiles[node.rank], out.held_as(var)
    if out.kernel.span(keys) != (node.axis,) or out.words.spreads[node.axis, False].threads != LANES - 1:
        raise Unsupported("it sorts only one row for each warp")
    spread = out.words.spreads[node.rank, False] if ranks >= LANES else _ALL_LANES
    if spread.threads != LANES - 1 or (1 < ranks < LANES and out.words.spreads[node.rank, False].registers > 1):
        raise Unsupported("the ranks of a sort are not spread over the lanes")
    count, least = spread.registers, out.text(Const(identity("max", node.dtype), node.dtype))
    at, bits = {node.rank: Slot(False, "n")}, len(spread.bits)
    if is_new:
        out.declare(var, form)
    with out.braces(""):
        out.line(f"{kind} kept[{count}], batch[{count}];")
        out.line(f"EACH(n, {count}) kept[n] = lane < {ranks} ? {out.text(onto, at)} : {least};")
        own = out.words.spreads[node.axis, False].registers
        out.line(f"{kind} keys[{own}];", f"EACH(n, {own}) keys[n] = {out.text(keys, {node.axis: Slot(False, 'n')})};")
        out.line(f"const {kind} worst = __shfl_sync(~0u, kept[{count - 1}], {min(ranks, LANES) - 1});")
        scratch = f"shared_start() + warp * {scratch_bytes(out.kernel)}"
        with out.braces(f"if (gather_best<{node.rank.size}, {kind}>(batch, keys, worst, {least}, {scratch}))"):
            for top in range(bits):
                out.line(_exchange("batch", spread, top, mirrored=True) + _tidy("batch", spread, top))
            if isinstance(onto, Const):
                out.line(f"EACH(n, {count}) kept[n] = batch[n];")
            else:
                mirror = f"__shfl_xor_sync(~0u, batch[{count - 1} - n], {LANES - 1})"
                out.line(f"EACH(n, {count}) kept[n] = maximum(kept[n], {mirror});", _tidy("kept", spread, bits))
        result = "kept[n]" if ranks >= LANES else f"__shfl_sync(~0u, kept[n], lane % {ranks})"
        out.line(f"EACH(n, {count}) {out.text(var, at)} = {result};")


def _tidy(array: str, spread: Spread, bits: int) -> str:
    """Sorts each run of 2^`bits` keys that first falls and then rises."""
    return "".join(_exchange(array, spread, bit) for bit in reversed(range(bits)))


def _exchange(array: str, spread: Spread, top: int, mirrored: bool = False) -> str:
    """Each key meets the one whose rank differs in bit `top`, and if `mirrored` in all lower bits too."""

    def masks(bits: range) -> str:
        registers = sum(1 << spread.bits[:n].count(None) for n in bits if spread.bits[n] is None)
        return f"{registers}, {Spread(spread.bits[bits.start : bits.stop]).threads}"

    return f"exchange<{masks(range(0 if mirrored else top, top + 1))}, {masks(range(top, top + 1))}>({array}); "
