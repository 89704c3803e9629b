"""Tuning records: what won in one region on one GPU, and what was tried. They are plain data; see docs/tuning.md."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, Self

from nautilus.ir.algebra import Definition, Update
from nautilus.ir.expr import Load, Map, Reduce, Tensor, walk
from nautilus.ir.printer import show_type
from nautilus.ir.space import Decision, Setting, Space
from nautilus.tuning.builds import find_choice
from nautilus.tuning.efforts import EFFORTS
from nautilus.tuning.store import Shelf, digest, toolchain
from nautilus.tuning.trials import Trial, is_time

FORMAT, MOST_SIMILAR = 1, 8


@dataclass(frozen=True)
class Record:
    """`winners` has a trial for each stage of `plan`. A record with no plan only remembers failures."""

    name: str
    program: str
    gpu: str
    toolchain: str
    effort: str
    plan: str | None
    us: float | None
    winners: tuple[Trial, ...]
    trials: tuple[Trial, ...]

    def to_json(self) -> dict[str, Any]:
        lists = {name: [trial.to_json() for trial in getattr(self, name)] for name in ("winners", "trials")}
        return {"format": FORMAT, **vars(self), **lists}

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """Raises ValueError, with the reason, unless `value` is a record."""
        if not isinstance(value, dict) or value.get("format") != FORMAT:
            raise ValueError(f"it is not a tuning record of format {FORMAT}")
        given: dict[str, Any] = {field.name: value.get(field.name) for field in fields(cls)}
        if not (
            all(isinstance(given[name], str) for name in ("name", "program", "gpu", "toolchain", "effort"))
            and all(isinstance(given[name], list) for name in ("winners", "trials"))
            and re.fullmatch(r"[0-9a-f]{12}-[0-9a-f]{32}", given["name"])
            and given["effort"] in EFFORTS
            and (given["plan"] is None or isinstance(given["plan"], str))
            and (given["us"] is None or is_time(given["us"]))
        ):
            raise ValueError("a field of a tuning record is missing or malformed")
        given |= {name: tuple(map(Trial.from_json, given[name])) for name in ("winners", "trials")}
        return cls(**given)

    def replayed(self, space: Space) -> Decision | None:
        """The decision that won, if the space still holds it."""
        for plan in space.plans:
            if plan.name == self.plan and [stage.key for stage in plan.stages] == [w.stage for w in self.winners]:
                found = [find_choice(stage, w.choice) for stage, w in zip(plan.stages, self.winners, strict=True)]
                if all(found):
                    return Decision(plan, tuple(filter(None, found)), self.us)
        return None


def read_record(name: str) -> Record | None:
    with suppress(ValueError):
        record = Record.from_json(Shelf("records").read(name))
        return record if record.name == name else None
    return None


def all_records(prefix: str = "") -> Iterator[Record]:
    return filter(None, map(read_record, Shelf("records").names(prefix)))


def write_record(record: Record) -> bool:
    return Shelf("records").write(record.name, record.to_json())


@dataclass(frozen=True)
class Records:
    """The records of one GPU and setting, under this toolchain."""

    gpu: str
    setting: Setting

    def name(self, space: Space) -> str:
        hints = list(space.program.bucket.hints.values())
        return f"{_likeness(space)}-{digest(space.key, hints, self.setting, self.gpu, toolchain())}"

    def find(self, space: Space) -> Record | None:
        return read_record(self.name(space))

    def similar(self, space: Space) -> list[Record]:
        """Records of the same operations at any size, on any GPU and toolchain. This GPU's come first."""
        found = islice(all_records(_likeness(space)), 8 * MOST_SIMILAR)
        return sorted(found, key=lambda record: record.gpu != self.gpu)[:MOST_SIMILAR]

    def keep(
        self, space: Space, effort: str, trials: list[Trial], decision: Decision | None, winners: list[Trial]
    ) -> None:
        inputs = ", ".join(show_type(value) for value in space.program.inputs if isinstance(value, Tensor))
        plan, us = (decision.plan.name, decision.measured_us) if decision else (None, None)
        about = self.name(space), f"{space.program.name}({inputs})", self.gpu, toolchain(), effort
        write_record(Record(*about, plan, us, tuple(winners), tuple(trials)))


def _likeness(space: Space) -> str:
    """The same for regions with the same reductions, floating operators and types."""
    nodes = walk(*(step.body for step in space.program.steps if isinstance(step, Definition | Update)))
    kinds = [
        (type(node).__name__, getattr(node, "op", ""), str(node.dtype))
        for node in nodes
        if isinstance(node, Load | Reduce) or (isinstance(node, Map) and node.dtype.is_floating_point)
    ]
    return digest(sorted(set(kinds)), sum(kind[0] == "Reduce" for kind in kinds))[:12]
