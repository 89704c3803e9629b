"""A consumer's work on tiles in its registers: maps, reductions by shuffles, checks and stores."""

import torch

from nautilus.codegen.cuda.layout import DEPTH, NARROW, STAGING_SLOTS, WARP_ROWS, WIDEST_SPAN, Staged
from nautilus.codegen.cuda.producer import coordinates
from nautilus.codegen.cuda.scalars import Writer
from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Expr
from nautilus.ir.printer import short_type
from nautilus.ir.tile import Check, Collapse, Store, Var

_JOIN = {"sum": "{} + {}", "prod": "{} * {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_CHAINS = 2  # a row is reduced in this many independent chains, to hide the latency of each step


class RegisterWriter(Writer):
    def each(self, tile: Expr) -> str:
        return "".join(f"EACH({counter}, {length}) " for counter, length in self.layout.registers(tile).items())

    def declare(self, var: Var) -> None:
        shape = "".join(f"[{length}]" for length in self.layout.registers(var).values())
        self.line(f"{self.held_as(var)} {self.name(var)}{shape};")

    def assign(self, var: Var, value: Expr) -> None:
        if isinstance(value, Collapse):
            self._collapse(var, value)
        else:
            self.line(f"{self.each(var)}{self.text(var)} = {self.text(value)};")

    def _collapse(self, var: Var, node: Collapse) -> None:
        if node.axis is self.layout.row or node.dtype.itemsize < 4:
            raise Unsupported("it reduces only along columns, and in 32 bits or more")
        (body,), join, kind = node.args, _JOIN[node.op].format, self.held_as(var)
        columns = self.layout.registers(body)["c"]
        with self.braces(self.each(var).rstrip()):
            chain, element = f"chain[c % {_CHAINS}]", f"{kind}({self.text(body)})"
            self.line(
                f"{kind} chain[{_CHAINS}];",
                f"EACH(c, {columns}) {{ {kind} x = {element}; {chain} = c < {_CHAINS} ? x : {join(chain, 'x')}; }}",
                f"{kind} x = {join('chain[0]', 'chain[1]')};",
                f"EACH(s, 2) x = {join('x', '__shfl_xor_sync(~0u, x, 1 << s)')};",
                f"{self.text(var)} = x;",
            )

    def check(self, check: Check) -> None:
        failure = '__assertfail("index out of range", __FILE__, __LINE__, "", 1);'
        self.line(f"{self.each(check.condition)}if (!{self.text(check.condition)}) {failure}")

    def store(self, store: Store) -> None:
        if staged := self.layout.staged_stores.get(store):
            self._store_by_copy(store, staged)
            return
        held = self.layout.registers(store.offset)
        if store.scatter and len(held) < 2:
            raise Unsupported("another thread may still read what an update in place would write")
        # Of the threads that hold the same element, the first writes it.
        conditions = [own for counter, own in (("r", "my_row == 0"), ("c", "my_column == 0")) if counter not in held]
        conditions += [self.text(store.mask)] if store.mask is not TRUE else []
        value = self.text(store.value)
        if store.tensor.dtype in NARROW:
            value = f"pack_{short_type(store.tensor.dtype)}({value}, 0.f)"
        guard = f"if ({' && '.join(conditions)}) " if conditions else ""
        self.line(
            f"{self.each(store.offset)}{guard}{self.signature[store.tensor]}[{self.text(store.offset)}] = {value};"
        )

    def _store_by_copy(self, store: Store, staged: Staged) -> None:
        """Each warp swizzles a span of its 16 rows into shared memory, and has the copy engine take it from there."""
        span, steps = staged.span_bytes, staged.span_bytes // 2 // DEPTH
        value = store.value
        assert value.dtype != torch.float32
        with self.braces(f"EACH(m, {self.layout.row_blocks}) EACH(s, {staged.spans})"):
            self.line(
                f"const u32 to = staging + stores++ % {STAGING_SLOTS} * {WARP_ROWS * WIDEST_SPAN};",
                f"if (lane == 0) copies_have_read<{STAGING_SLOTS - 1}>();",
                "__syncwarp();",
            )
            with self.braces(f"EACH(k, {steps})"):
                pair = self.packed(value, f"(s * {steps} + k) * 2 + n / 2", "2 * m + n % 2")
                self.line(
                    f"u32 pairs[4], at = lane % 16 * {span} + k * 32 + lane / 16 * 16;",
                    f"EACH(n, 4) pairs[n] = {pair};",
                    f"store_matrices(to + (at ^ at >> 3 & {span - 16}), pairs[0], pairs[1], pairs[2], pairs[3]);",
                )
            at = coordinates(self, staged, f"s * {span // 2}", "my_row - lane / 4 + row(2 * m)")
            self.line("publish_shared();", "__syncwarp();")
            self.line(f"if (lane == 0) copy_out(to, {self.signature[staged.descriptor()]}, {at});")
