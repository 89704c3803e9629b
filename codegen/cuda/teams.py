"""Joining the partial results of a team: the warps of a block, and the blocks of a cluster, always in one order.

A value is sent when it is known and received when it is needed, so that independent ones share their barriers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.codegen.cuda.forms import Form
from nautilus.codegen.cuda.loads import LANES
from nautilus.codegen.cuda.registers import RegisterWriter, joiner
from nautilus.codegen.cuda.runs import WORD
from nautilus.errors import Unsupported
from nautilus.ir.build import apply, conjuncts
from nautilus.ir.tile import Across, Assign, Statement, Store, Var, statements

MOST_READS = 32  # by one thread; where there would be more, the warps first share the work


@dataclass
class _Message:
    """A value on its way. At present it lies in the `count` slots of `slots`."""

    var: Var
    form: Form
    op: str
    registers: int
    slots: str = ""
    count: int = 0


class Team:
    def __init__(self, out: RegisterWriter) -> None:
        self.out, self.member = out, out.kernel.team
        self.warps, self.blocks = out.kernel.knobs["warps"], out.kernel.knobs.get("cluster", 1)
        self.shared_bytes = 0
        self._sent: list[_Message] = []
        self._barriers: dict[int, int] = {}  # the place of each round's barrier, and the bytes that it waits for

    def opening(self) -> list[str]:
        """The barriers on which blocks wait for each other's results."""
        if not self._barriers:
            return []
        rounds = (
            f"barrier_init(shared_start() + {at}, 1), barrier_expect(shared_start() + {at}, {size});"
            for at, size in self._barriers.items()
        )
        return ["if (threadIdx.x == 0) {", *(f"  {line}" for line in rounds), "}", "cluster_arrive();"]

    def _slots(self, message: _Message, count: int) -> str:
        """Move the message to new slots. Returns how its registers are read from the old ones."""
        old, kind = f"{message.slots}.joined({joiner(message.op)}, n)", self.out.held_as(message.var)
        if kind not in ("float", "int"):
            raise Unsupported("warps exchange only 32-bit numbers")
        message.slots, message.count = self.out.words.names.fresh(f"{message.var.name}_slots"), count
        self.out.line(
            f"Slots<{kind}, {message.registers}, {count}> {message.slots}{{shared_start() + {self.shared_bytes}}};"
        )
        self.shared_bytes += message.registers * count * LANES * WORD
        return old

    def _number(self, form: Form) -> str:
        counts = self.out.counts(form)
        steps = (math.prod(list(counts.values())[n + 1 :]) for n in range(len(counts)))
        terms = (self.out.counter(axis) + f" * {step}" * (step > 1) for axis, step in zip(counts, steps, strict=True))
        return " + ".join(terms) or "0"

    def send(self, var: Var, value: Across) -> None:
        out = self.out
        for form in out.forms.needed[var]:
            message = _Message(var, form, value.op, math.prod(out.counts(form).values()))
            self._slots(message, self.warps)
            own = out.text(value.args[0], out.place(form))
            out.line(f"{out.each(form)}{message.slots}.put(warp, {self._number(form)}, {own});")
            self._sent.append(message)

    def receive(self, wanted: set[Var], rest: Sequence[Statement]) -> None:
        """Take in all that was sent, if any of it is `wanted`. Members leave once the `rest` has no work for them."""
        if wanted.isdisjoint(message.var for message in self._sent):
            return
        out, leaving = self.out, self._only_the_first_works(rest)
        out.line("__syncthreads();")
        if self.blocks > 1:
            self._between_blocks(leaving)
        if large := [message for message in self._sent if message.registers * message.count > MOST_READS]:
            for message in large:
                joined = self._slots(message, 1)
                out.line(f"SHARE(n, {message.registers}, {self.warps}) {message.slots}.put(0, n, {joined});")
            out.line("__syncthreads();")
        out.line(*["if (warp) return;"] * leaving)
        for message in self._sent:
            out.declare(message.var, form := message.form)
            joined = f"{message.slots}.joined({joiner(message.op)}, {self._number(form)})"
            out.line(f"{out.each(form)}{out.text(message.var, out.place(form))} = {joined};")
        self._sent = []

    def _between_blocks(self, leaving: bool) -> None:
        """Each block sends its own result to all, or if the others are `leaving` to the first."""
        out, rank, at = self.out, f"blockIdx.x % {self.blocks}", self.shared_bytes
        out.line(*["cluster_wait();"] * (not self._barriers))
        self._barriers[at] = sum(message.registers for message in self._sent) * self.blocks * LANES * WORD
        self.shared_bytes += LANES * WORD
        for message in self._sent:
            joined = self._slots(message, self.blocks)
            send = f"{message.slots}.send<{1 if leaving else self.blocks}>({rank}, n, {joined}, shared_start() + {at});"
            out.line(f"SHARE(n, {message.registers}, {self.warps}) {send}")
        out.line(*[f"if ({rank}) return;"] * leaving, f"barrier_wait(shared_start() + {at}, 0);")

    def _only_the_first_works(self, rest: Sequence[Statement]) -> bool:
        assert self.member
        first, later = apply("eq", self.member, 0), list(statements(tuple(rest)))
        stores = all(first in conjuncts(s.mask) for s in later if isinstance(s, Store))
        return stores and not any(isinstance(s, Assign) and isinstance(s.value, Across) for s in later)
