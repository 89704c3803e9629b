"""What Nautilus makes of a function: its kernels, its library calls, what it could not lift, and why."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from textwrap import indent
from typing import Any, Self

from nautilus import codegen
from nautilus.ir.algebra import Call, Opaque, Program
from nautilus.ir.printer import show_program
from nautilus.ir.sizes import Bucket
from nautilus.ir.space import Decision, Piece, Site, Space
from nautilus.ir.tile import Kernel, TileProgram
from nautilus.ir.tile_verify import verify_kernel
from nautilus.rewrites.rules import RULES
from nautilus.tuning.builds import label

REFUTED = "Refuted by z3"


@dataclass(frozen=True)
class KernelReport:
    name: str
    backend: str
    source: str
    notes: tuple[str, ...]  # its mathematics and its schedule
    proof: str | None = None  # what z3 says of its accesses, if it was asked

    def __str__(self) -> str:
        return "\n  ".join([f"{self.name} ({self.backend})", *self.notes, *filter(None, [self.proof])])


@dataclass(frozen=True)
class Fallback:
    """An operator that stays a PyTorch call because it could not be lifted. `line` is the user's."""

    operator: str
    reason: str
    line: str

    def __str__(self) -> str:
        return f"{self.operator}: {self.reason}" + (f" ({self.line})" if self.line else "")


@dataclass(frozen=True)
class Estimate:
    """The plan for one region, which runs `count` times. Times are for one run; `measured_us` is None if untimed."""

    region: str
    count: int
    plan: str
    schedules: tuple[str, ...]
    floor_us: float
    estimate_us: float
    measured_us: float | None

    def __str__(self) -> str:
        measured = "not timed" if self.measured_us is None else f"measured {self.measured_us:.1f} µs"
        times = f"floor {self.floor_us:.1f} µs, estimate {self.estimate_us:.1f} µs, {measured}"
        region = self.region + (f" ×{self.count}" if self.count > 1 else "")
        return "\n  ".join([f"{region}: {times}", f"plan: {self.plan}", *(f"schedule: {s}" for s in self.schedules)])


@dataclass(frozen=True)
class Compiled:
    """A program, its pieces, what was decided for them, and the result."""

    program: Program
    pieces: Sequence[Piece]
    decisions: Mapping[Space, Decision]
    linked: TileProgram


@dataclass(frozen=True)
class Report:
    target: str
    kernels: list[KernelReport]  # in launch order
    library_calls: list[str]  # chosen on merit
    fallbacks: list[Fallback]
    rewrites: list[str]  # the rules and repairs used
    scratch_bytes: int  # the peak of memory beyond the inputs and outputs
    algebra: str
    pruned: list[str]  # what the search dropped, and any bound that it reached
    estimates: list[Estimate]

    @classmethod
    def of(cls, parts: Sequence[Compiled], target: str, verified: bool = False) -> Self:
        """The report on a function that runs as `parts`, one after another. `verified` adds each kernel's proof."""
        calls = [step for part in parts for step in part.linked.steps if isinstance(step, Call)]
        decided = [item for part in parts for item in part.decisions.items()]
        return cls(
            target,
            kernels=[kernel for part in parts for kernel in _kernels(part.linked, verified)],
            library_calls=[_function(call) for call in calls if call.reason is None],
            fallbacks=fallbacks_of(calls),
            rewrites=list(dict.fromkeys(rule for _, decision in decided for rule in decision.plan.rewrites)),
            scratch_bytes=max((codegen.scratch_bytes(part.linked) for part in parts), default=0),
            algebra="\n\n".join(show_program(part.program) for part in parts),
            pruned=[f"{space.program.name}: {line}" for space, _ in decided for line in space.pruned],
            estimates=[_estimate(part, space) for part in parts for space in part.decisions],
        )

    @property
    def floor_us(self) -> float:
        return sum(region.count * region.floor_us for region in self.estimates)

    @property
    def estimate_us(self) -> float:
        """The cost model's time for all but the fallbacks."""
        return sum(region.count * region.estimate_us for region in self.estimates)

    @property
    def measured_us(self) -> float | None:
        """The sum of the regions' times, if all were timed."""
        times = [region.count * region.measured_us for region in self.estimates if region.measured_us is not None]
        return sum(times) if times and len(times) == len(self.estimates) else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name) for name in ("floor_us", "estimate_us", "measured_us")}

    def summary(self) -> str:
        counts: dict[str, Sized] = {
            "kernel": self.kernels,
            "library call": self.library_calls,
            "fallback": self.fallbacks,
        }
        listed = ", ".join(f"{len(items)} {name}{'s' * (len(items) != 1)}" for name, items in counts.items())
        return f"{listed} and {self.scratch_bytes:,} bytes of scratch memory on {self.target}"

    def sections(self) -> dict[str, list[str]]:
        """The parts that have anything to say, as entries under a title."""
        sections: dict[str, Iterable[object]] = {
            "Algebra": [self.algebra] if self.algebra else [],
            "Rewrites and repairs (each proved by z3)": map(_with_algebra, self.rewrites),
            "Kernels": self.kernels,
            "Library calls": self.library_calls,
            "Fallbacks": self.fallbacks,
            "Regions": self.estimates,
            "Pruned": self.pruned,
        }
        return {title: entries for title, items in sections.items() if (entries := list(map(str, items)))}

    def __str__(self) -> str:
        parts = ("\n".join([title, *(indent(e, "  ") for e in entries)]) for title, entries in self.sections().items())
        return "\n\n".join([self.summary(), *parts])


def fallbacks_of(steps: Iterable[object]) -> list[Fallback]:
    calls = (step for step in steps if isinstance(step, Call))
    return [Fallback(c.origin.operator or _function(c), c.reason, c.origin.line) for c in calls if c.reason is not None]


def _with_algebra(name: str) -> str:
    return next((f"{name}: {' '.join(rule.algebra.split())}" for rule in RULES if rule.name == name), name)


def _function(call: Call) -> str:
    return call.function.name if isinstance(call.function, Opaque) else call.function


def _kernels(program: TileProgram, verified: bool) -> list[KernelReport]:
    def report(kernel: Kernel) -> KernelReport:
        name, source = codegen.kernel_name(kernel, program.bucket), codegen.kernel_source(kernel, program.bucket)
        return KernelReport(
            name, kernel.backend, source, kernel.notes, _proof(kernel, program.bucket) if verified else None
        )

    reports = {kernel: report(kernel) for kernel in set(program.kernels)}
    return [reports[kernel] for kernel in program.kernels]


def _proof(kernel: Kernel, bucket: Bucket) -> str:
    findings, sizes = verify_kernel(kernel, bucket.hints), " at the tuned sizes" * bool(bucket.hints)
    for verdict, words in (("refuted", REFUTED), ("unproved", "Not proved by z3")):
        if messages := [finding.message for finding in findings if finding.verdict == verdict]:
            return f"{words}{sizes}: {'; '.join(messages)}."
    return f"Proved by z3{sizes}: every access is in bounds, and each output element is written once."


def _estimate(part: Compiled, space: Space) -> Estimate:
    decision = part.decisions[space]
    return Estimate(
        space.program.name,
        sum(isinstance(piece, Site) and piece.space is space for piece in part.pieces),
        decision.plan.name,
        tuple(map(label, decision.choices)),
        min(sum(stage.floor_us for stage in plan.stages) for plan in space.plans),
        sum(choice.estimate_us for choice in decision.choices),
        decision.measured_us,
    )
