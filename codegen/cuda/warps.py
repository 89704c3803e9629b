"""Kernels in which each warp runs the tile program by itself, with operands loaded straight into its registers."""

import math
from collections.abc import Sequence

from nautilus.codegen.cuda.arrange import arranged, loads_first, read_by
from nautilus.codegen.cuda.forms import Forms, Slot
from nautilus.codegen.cuda.frame import Frame
from nautilus.codegen.cuda.loads import LANES
from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.codegen.cuda.scalars import Vocabulary
from nautilus.codegen.cuda.spreading import spreads
from nautilus.codegen.cuda.teams import Team
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.survey import Survey
from nautilus.errors import Unsupported
from nautilus.ir.expr import Fetch
from nautilus.ir.printer import short_type
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import Across, Assign, Check, Dot, Enter, Kernel, Loop, Statement, Store, Var, When

DEPTH = 16  # of one instruction


class _Warp(RegisterWriter):
    def __init__(self, words: Vocabulary, forms: Forms) -> None:
        super().__init__(words, forms)
        self.team = Team(self)
        self.declared: set[Var] = set()
        sizes = {t: self.ranges.bucket.typical(t.span) * t.dtype.itemsize for t in self.survey.fetched}
        heavy = {tensor for tensor, size in sizes.items() if 2 * size > max(sizes.values())}
        self.streamed = heavy - self.survey.stored if self.kernel.knobs.get("stream") else set()

    def body(self, body: Sequence[Statement]) -> None:
        outer, self.declared = self.declared, set(self.declared)
        for at, statement in enumerate(body):
            self.team.receive(read_by(statement), body[at:])
            match statement:
                case Enter():
                    self.enter(statement)
                case Assign(var, value):
                    is_new = var not in self.declared
                    self.declared.add(var)
                    if isinstance(value, Across):
                        self.team.send(var, value)
                    elif isinstance(value, Dot):
                        self._product(var, value, is_new)
                    else:
                        self.assign(var, value, is_new, isinstance(value, Fetch) and value.tensor in self.streamed)
                case Store():
                    self.store(statement)
                case Check():
                    self.check(statement)
                case Loop():
                    with self.braces(self.loop_head(statement)):
                        self.body(statement.body)
                case When(condition, inner):
                    with self.braces(f"if ({self.text(condition)})"):
                        self.body(inner)
        self.declared = outer

    def _product(self, var: Var, dot: Dot, is_new: bool) -> None:
        (row, column), (left, right, onto), tiles = self.survey.sides(dot), dot.args, self.kernel.tiles
        if tiles[dot.axis] < DEPTH:
            raise Unsupported(f"{dot.axis.name} is too short to be summed on the tensor cores")
        if onto is not var:
            self.assign(var, onto, is_new)
        rows = [Slot(True, f"2 * m + {half}") for half in (0, 1)] if tiles[row] > 8 else [Slot(True, "0")]
        pairs = [[{dot.axis: Slot(False, f"4 * k + {at + n}")} for n in (0, 1)] for at in (0, 2)]
        low = self.words.spreads[column, True].run
        first = f"n / {low} * {2 * low} + n % {low}" if low > 1 else "2 * n"
        across = [Slot(False, first + f" + {low}" * pair) for pair in (0, 1)]
        arguments = [
            [self.text(var, {row: line, column: at}) for line in rows for at in across],
            [self.pair(left, *({**end, row: line} for end in ends)) for ends in pairs for line in rows],
            [self.pair(right, *({**end, column: Slot(True, "n")} for end in ends)) for ends in pairs],
        ]
        steps = (
            f"EACH(k, {tiles[dot.axis] // DEPTH}) EACH(m, {math.ceil(tiles[row] / 16)}) EACH(n, {tiles[column] // 8})"
        )
        self.line(f"{steps} warp_product_{short_type(left.dtype)}(")
        self.line(*(f"    {', '.join(group)}{end}" for group, end in zip(arguments, (",", ",", ");"), strict=True)))


def frame(kernel: Kernel, bucket: Bucket) -> Frame:
    kernel = loads_first(arranged(kernel))
    forms = Forms(Survey(kernel))
    words, warps = Vocabulary(Ranges(kernel, bucket), spreads(forms, bucket)), kernel.knobs["warps"]
    out = _Warp(words, forms)
    out.body(kernel.body)
    lines = [
        f"const int warp = __shfl_sync(~0u, threadIdx.x / {LANES}, 0), lane = threadIdx.x % {LANES};",
        f"const int block = blockIdx.x * {warps} + warp;",
        *words.declared_firsts(),
        *out.team.opening(),
        "follow_previous_kernel();",
        *["if (block >= blocks) return;"] * (kernel.team is None),
        *out.declared_tables(),
        *out.lines,
    ]
    return Frame(
        words, lines, warps * LANES, out.team.shared_bytes, each=warps, resident=kernel.knobs.get("resident", 1)
    )
