"""Kernels in which each warp runs the tile program by itself, with operands loaded straight into its registers."""

from collections.abc import Sequence

from nautilus.codegen.cuda.arrange import arranged, loads_first, read_by
from nautilus.codegen.cuda.forms import Forms, Slot
from nautilus.codegen.cuda.frame import Frame
from nautilus.codegen.cuda.loads import LANES
from nautilus.codegen.cuda.pacing import PacedWriter, slow_terms_named
from nautilus.codegen.cuda.scalars import Vocabulary, Writer, header
from nautilus.codegen.cuda.sorting import scratch_bytes
from nautilus.codegen.cuda.spreading import spreads
from nautilus.codegen.cuda.teams import Team
from nautilus.codegen.cuda.waiting import FLAG_BYTES, LET_NEXT_START, wait
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.survey import Survey
from nautilus.errors import Unsupported
from nautilus.ir.expr import Fetch
from nautilus.ir.printer import short_type
from nautilus.ir.sizes import Bucket, ceil_div
from nautilus.ir.tile import Across, Assign, Check, Dot, Enter, Kernel, Loop, Statement, Store, Var, When

DEPTH = 16  # of one instruction


class _Warp(PacedWriter):
    def __init__(self, words: Vocabulary, forms: Forms) -> None:
        super().__init__(words, forms)
        self.team = Team(self)
        self.declared: set[Var] = set()
        self.last_loop = next((s for s in reversed(self.kernel.body) if isinstance(s, Loop)), None)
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
                    self._loop(statement)
                case When(condition, inner):
                    with self.braces(f"if ({self.text(condition)})"):
                        self.body(inner)
        self.declared = outer

    def _loop(self, loop: Loop) -> None:
        """With the knob `warm`, the next kernel may start after the last loop, or at 2 as its last step begins."""
        warm = self.kernel.knobs.get("warm", 0) * (loop is self.last_loop)
        with self.braces(self.loop_head(loop)):
            if warm == 2:
                at, tile = self.name(loop.axis), self.kernel.tiles[loop.axis]
                self.line(f"if ({at} + {tile} >= {self.text(loop.stop)}) {LET_NEXT_START}")
            if not (self.kernel.knobs.get("overlap") and self.paced(loop, self.declared, self.body)):
                self.body(loop.body)
        self.line(*[LET_NEXT_START] * bool(warm))

    def _product(self, var: Var, dot: Dot, is_new: bool) -> None:
        (row, column), (left, right, onto), tiles = self.survey.sides(dot), dot.args, self.kernel.tiles
        if left.dtype.itemsize != 2:
            raise Unsupported("it needs bfloat16 or float16 products")
        if min(tiles[dot.axis], tiles[column]) < DEPTH:
            raise Unsupported("an operand is too small for the tensor cores")
        if onto is not var:
            self.assign(var, onto, is_new)
        if (dot.axis, True) in self.forms.usual(
            left
        ):  # the order of the sum is then given, where otherwise any would do
            pairs = [[self.off_lines(dot.axis, f"2 * k + {half}", end) for end in (0, 1)] for half in (0, 1)]
            rows = [self.off_lines(row, "n", end) for end in (0, 1)]
            lines = ([{dot.axis: Slot(True, f"2 * k + {half}"), row: end} for end in rows] for half in (0, 1))
            narrow = [f"transposed({self.pair(left, *ends)})" for ends in lines]
        else:
            pairs = [[Slot(False, f"4 * k + {2 * half + end}") for end in (0, 1)] for half in (0, 1)]
            narrow = [self.pair(left, *({dot.axis: end, row: Slot(True, "n")} for end in ends)) for ends in pairs]
        columns = [Slot(True, f"2 * m + {half}") for half in (0, 1)]
        sums = [self.text(var, {column: at, row: self.off_lines(row, "n", end)}) for at in columns for end in (0, 1)]
        wide = [self.pair(right, *({dot.axis: end, column: at} for end in ends)) for ends in pairs for at in columns]
        steps = f"EACH(k, {tiles[dot.axis] // DEPTH}) EACH(n, {tiles[row] // 8}) EACH(m, {tiles[column] // DEPTH})"
        self.line(f"{steps} warp_product_{short_type(left.dtype)}(", f"    {', '.join(sums)},")
        self.line(*(f"    {operand}," for operand in (*wide, narrow[0])), f"    {narrow[1]});")


def frame(kernel: Kernel, bucket: Bucket) -> Frame:
    kernel, paced = loads_first(arranged(kernel)), bool(kernel.knobs.get("overlap"))
    kernel = slow_terms_named(kernel) if paced else kernel
    forms, ranges = Forms(Survey(kernel), swapped=True), Ranges(kernel, bucket)
    words, warps = Vocabulary(ranges, spreads(forms, ranges)), kernel.knobs["warps"]
    out = _Warp(words, forms)
    out.body(kernel.body)
    scratch, warm = scratch_bytes(kernel), bool(kernel.knobs.get("warm"))
    shared, definitions = out.team.shared_bytes + warps * scratch, (header("sorting"),) * bool(scratch)
    waiting = Writer(words)
    wait(waiting, f"shared_start() + {shared}", int(ceil_div(bucket.typical(kernel.blocks), warps)))
    lines = [
        f"const int warp = __shfl_sync(~0u, threadIdx.x / {LANES}, 0), lane = threadIdx.x % {LANES};",
        f"const int block = blockIdx.x * {warps} + warp;",
        *words.declared_firsts(),
        *out.team.opening(),
        *waiting.lines,
        *[LET_NEXT_START] * (warm and out.last_loop is None),
        *["if (block >= blocks) return;"] * (kernel.team is None),
        *out.declared_tables(),
        *out.lines,
    ]
    shared += FLAG_BYTES * warm
    resident = kernel.knobs.get("resident", 1)
    return Frame(words, lines, warps * LANES, shared, each=warps, resident=resident, definitions=definitions)
