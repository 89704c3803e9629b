"""What became of a candidate."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, get_args

from nautilus.ir.space import Choice
from nautilus.tuning.builds import label

# `lost` and `memory` may be the machine's fault, so they are tried again another day. The other failures are not.
Outcome = Literal["timed", "unbuildable", "spills", "wrong", "crashed", "lost", "memory"]
LASTING, DANGEROUS = ("unbuildable", "spills", "wrong", "crashed"), ("wrong", "crashed")


@dataclass(frozen=True)
class Trial:
    stage: str  # its key
    family: str
    knobs: Mapping[str, int]
    estimate_us: float
    outcome: Outcome
    us: float | None = None
    detail: str = ""

    @classmethod
    def of(cls, stage: str, choice: Choice, outcome: Outcome, us: float | None = None, detail: str = "") -> Self:
        return cls(stage, choice.family, dict(choice.knobs), float(choice.estimate_us), outcome, us, detail[:300])

    @property
    def choice(self) -> Choice:
        return Choice(self.family, self.knobs, self.estimate_us)

    @property
    def label(self) -> str:
        return label(self.choice)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """Raises ValueError unless `value` is a trial."""
        match value:
            case {
                "stage": str(stage),
                "family": str(family),
                "knobs": dict(knobs),
                "estimate_us": estimate,
                "outcome": outcome,
                "us": us,
                "detail": str(detail),
            } if (
                outcome in get_args(Outcome)
                and all(type(knob) is int and abs(knob) < 2**63 for knob in knobs.values())
                and is_time(estimate)
                and (is_time(us) and us > 0 if outcome == "timed" else us is None)
            ):
                return cls(stage, family, knobs, estimate, outcome, us, detail)
        raise ValueError("a trial is malformed")


def is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15
