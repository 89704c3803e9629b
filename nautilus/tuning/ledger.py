"""The tuner's line to other workers on the same search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nautilus.ir.space import Choice
from nautilus.tuning.trials import Trial


class Ledger:
    """The ledger of a worker that is alone, and so has nothing to tell or hear."""

    seed = 0

    def open(self, regions: Sequence[str]) -> float:
        """Join the search for the regions with these record names. Gives the seconds of budget already used up."""
        return 0.0

    def news(self) -> tuple[list[Trial], list[tuple[str, str]]]:
        """The trials that others have finished since the last call, and the stages and labels that they hold now."""
        return [], []

    def claim(self, stage: str, choice: Choice) -> None:
        """Say that this worker is going to try a choice."""

    @contextmanager
    def running(self, stage: str, choice: Choice) -> Iterator[None]:
        """In force while the choice is on the device, so that it takes the blame if this process dies."""
        yield

    def finish(self, trial: Trial) -> None:
        """Publish a trial, and give up its claim."""
