"""Checks of indices in a kernel of their own. Beside a call that may fail, the assembler overlaps no products."""

from dataclasses import replace

from nautilus.ir.expr import Axis, tensors_read, walk
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.tile import Check, Dot, Enter, Kernel, Loop, Statement, Store, When, expressions, statements
from nautilus.schedules.emitter import filtered, tidied


def checked_apart(kernel: Kernel) -> list[Kernel]:
    """The kernel, after one that makes its checks, if it has any and they need none of its products."""
    if not any(isinstance(statement, Check) for statement in statements(kernel.body)):
        return [kernel]
    body = _without_idle_loops(tidied([*filtered(kernel.body, lambda s: not isinstance(s, Store))]))
    every = list(statements(body))
    nodes = list(walk(*(expr for s in every for expr in expressions(s))))
    used = {node for node in nodes if isinstance(node, Axis)}.union(*(node.free for node in nodes))
    used |= {s.axis for s in every if isinstance(s, Loop)}
    tiles = {axis: tile for axis, tile in kernel.tiles.items() if axis in used}
    if any(isinstance(node, Dot) for node in nodes) or any(tile != power_of_two_above(tile) for tile in tiles.values()):
        return [kernel]
    body = tidied([*filtered(body, lambda s: not isinstance(s, Enter) or s.axis in used)])
    knobs, notes = {"warps": 1, "stages": 1, "early": 1}, (f"checks the indices of {kernel.name}",)
    checks = Kernel(
        f"{kernel.name}_checks", tuple(tensors_read(*nodes)), tiles, kernel.blocks, body, knobs, notes=notes
    )
    return [checks, replace(kernel, body=tidied([*filtered(kernel.body, lambda s: not isinstance(s, Check))]))]


def _without_idle_loops(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    def works(statement: Statement) -> bool:
        return any(not isinstance(inner, Loop | When | Enter) for inner in statements((statement,)))

    return tidied([*filtered(body, lambda s: isinstance(s, Enter) or works(s))])
