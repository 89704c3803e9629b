"""The producer: one thread that walks the kernel's loops ahead of the consumers, and starts every copy."""

from nautilus.codegen.cuda.arrange import reads
from nautilus.codegen.cuda.layout import Layout, Ring, Staged
from nautilus.codegen.cuda.scalars import Vocabulary, Writer
from nautilus.errors import Unsupported
from nautilus.ir.expr import Expr
from nautilus.ir.tile import Assign, Enter, Loop, Statement, statements


def coordinates(writer: Writer, staged: Staged, column: str, line: str) -> str:
    """Where a box starts, `column` elements and `line` lines into the tile."""
    at = staged.transfer
    inner = [f"{writer.name(at.columns)} + {column}", f"{writer.name(at.rows)} + {line}".removesuffix(" + 0")]
    return ", ".join([*inner, *map(writer.start_of, reversed(at.leading))])


class Producer(Writer):
    def __init__(self, words: Vocabulary, layout: Layout) -> None:
        super().__init__(words)
        self.layout = layout

    def write(self) -> None:
        wanted: list[Expr] = [at for ring in self.layout.rings.values() for at in ring.staged.transfer.leading]
        wanted += [s.start for s in self.layout.every if isinstance(s, Enter)]
        wanted += [
            limit for s in self.layout.every if isinstance(s, Loop) and self._copies(s) for limit in (s.start, s.stop)
        ]
        self.needed = {var for expr in wanted for var in reads(expr)}
        for statement in reversed(self.layout.every):
            if isinstance(statement, Assign) and statement.var in self.needed:
                if self.kernel.span(statement.var):
                    raise Unsupported("which tiles are loaded depends on a tile of data")
                self.needed.update(reads(statement.value))
        self._body(self.kernel.body)

    def _copies(self, loop: Loop) -> bool:
        return any(isinstance(s, Assign) and s.var in self.layout.rings for s in statements(loop.body))

    def _body(self, body: tuple[Statement, ...]) -> None:
        for statement in body:
            if isinstance(statement, Enter):
                self.enter(statement)
            elif isinstance(statement, Loop) and self._copies(statement):
                with self.braces(self.loop_head(statement)):
                    self._body(statement.body)
            elif isinstance(statement, Assign) and statement.var in self.layout.rings:
                self._copy(self.layout.rings[statement.var], self.name(statement.var))
            elif isinstance(statement, Assign) and statement.var in self.needed:
                if sum(isinstance(s, Assign) and s.var is statement.var for s in self.layout.every) > 1:
                    raise Unsupported("which tiles are loaded depends on the result of a loop")
                var = statement.var
                self.line(f"const {self.held_as(var)} {self.name(var)} = {self.text(statement.value)};")

    def _copy(self, ring: Ring, tile: str) -> None:
        staged, shared = ring.staged, ring.blocks > 1
        line = f"blockIdx.x % {ring.blocks} * {staged.lines // ring.blocks}" if shared else "0"
        to = f"{tile} + s * {staged.span_stride}" + (f" + {line} * {staged.span_bytes}" if shared else "")
        at = coordinates(self, staged, f"s * {staged.span_width}", line)
        source = self.words.parameter(staged.descriptor(ring.blocks))
        copy = f"{'copy_in_to_pair' if shared else 'copy_in'}({to}, bar, {source}, {at});"
        self.line(f"const u32 {tile} = {ring.name}.fill({staged.bytes}, bar);", f"EACH(s, {staged.spans}) {copy}")
