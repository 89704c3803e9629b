"""The child's side of `supervisor`."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nautilus.cli.supervisor import BEGAN, CRASHED, RUNNING
from nautilus.ir.space import Choice
from nautilus.tuning.shared import SharedLedger
from nautilus.tuning.store import write_atomically
from nautilus.tuning.trials import Trial


class SupervisedLedger(SharedLedger):
    def __init__(self, storage: str | None, folder: Path) -> None:
        super().__init__(storage)
        self._folder = folder
        self._crashed = [Trial.from_json(json.loads(note.read_text())) for note in folder.glob(f"{CRASHED}*")]

    @property
    def began(self) -> float | None:
        """When an earlier child began to tune, on the monotonic clock."""
        return float((self._folder / BEGAN).read_text()) if (self._folder / BEGAN).exists() else None

    def open(self, regions: Sequence[str]) -> None:
        super().open(regions)
        write_atomically(self._folder / BEGAN, str(self.began or time.monotonic()))
        for trial in self._crashed:
            self.finish(trial)

    def news(self) -> tuple[list[Trial], list[tuple[str, str]]]:
        (finished, claimed), crashed, self._crashed = super().news(), self._crashed, []
        return finished + crashed, claimed

    @contextmanager
    def running(self, stage: str, choice: Choice) -> Iterator[None]:
        trial = Trial.of(stage, choice, "crashed", detail="it killed or hung its process")
        write_atomically(self._folder / RUNNING, json.dumps(trial.to_json()))
        try:
            yield
        finally:
            (self._folder / RUNNING).unlink()


def end_with_supervisor() -> None:
    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
