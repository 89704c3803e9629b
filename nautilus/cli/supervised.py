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
from nautilus.tuning.store import digest, write_atomically
from nautilus.tuning.trials import Trial


class SupervisedLedger(SharedLedger):
    def __init__(self, storage: str | None, folder: Path) -> None:
        super().__init__(storage)
        self._folder = folder
        self._crashed = [Trial.from_json(json.loads(note.read_text())) for note in folder.glob(f"{CRASHED}*")]
        self._untold: list[Trial] = []

    def open(self, regions: Sequence[str]) -> float:
        super().open(regions)
        self._untold = list(self._crashed)
        for trial in self._crashed:
            self.finish(trial)
        note = self._folder / f"{BEGAN}{digest(*regions)}"
        if not note.exists():
            write_atomically(note, str(time.monotonic()))
        return time.monotonic() - float(note.read_text())

    def news(self) -> tuple[list[Trial], list[tuple[str, str]]]:
        (finished, claimed), crashed, self._untold = super().news(), self._untold, []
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
