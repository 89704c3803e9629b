"""Deciding with no trial: from the records, and from the cost model."""

from collections import Counter
from collections.abc import Sequence

from nautilus.ir.space import Choice, Decision, Piece, Site, Space, Stage
from nautilus.tuning.builds import Builder, label
from nautilus.tuning.efforts import serving
from nautilus.tuning.records import Records
from nautilus.tuning.trials import DANGEROUS


class Known:
    """What the records say of a program's spaces."""

    def __init__(self, pieces: Sequence[Piece], records: Records, effort: str) -> None:
        self.counts = Counter(piece.space for piece in pieces if isinstance(piece, Site))
        found = {space: record for space in self.counts if (record := records.find(space))}
        self.trials = [trial for record in found.values() for trial in record.trials]
        self.replayed = {
            space: decision
            for space, record in found.items()
            if record.effort in serving(effort) and (decision := record.replayed(space))
        }
        self._dangerous = {(trial.stage, trial.label) for trial in self.trials if trial.outcome in DANGEROUS}

    def barred(self, stage: Stage, choice: Choice) -> bool:
        return (stage.key, label(choice)) in self._dangerous


def decide_untimed(pieces: Sequence[Piece], builder: Builder, records: Records) -> dict[Space, Decision]:
    """Recorded winners where there are any, and the cost model's picks elsewhere. Nothing is run."""
    known = Known(pieces, records, "none")
    picks = builder.model_picks((space for space in known.counts if space not in known.replayed), known.barred)
    return {space: picks.get(space) or known.replayed[space] for space in known.counts}
