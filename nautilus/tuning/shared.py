"""One search shared by several workers, or resumed by a later one, through Optuna's storage."""

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from nautilus.errors import NautilusError
from nautilus.ir.space import Choice
from nautilus.tuning.builds import label
from nautilus.tuning.ledger import Ledger
from nautilus.tuning.proposals import quiet_study
from nautilus.tuning.store import Shelf, digest, log
from nautilus.tuning.trials import Trial

CLAIM_SECONDS, ATTEMPTS = 120.0, 3


class SharedLedger(Ledger):
    """Each trial of the study is one candidate: running while a worker holds it, and then finished with its result.

    `storage` is a database URL or the path of a journal file. By default it is a journal in the cache.
    """

    def __init__(self, storage: str | None = None) -> None:
        self._storage, self.seed = storage, int.from_bytes(os.urandom(3))
        self._study: optuna.Study | None = None
        self._held: dict[tuple[str, str], optuna.Trial] = {}
        self._seen: set[int] = set()

    def open(self, regions: Sequence[str]) -> None:
        name = f"nautilus-{digest(*regions)}"
        for attempt in range(1, ATTEMPTS + 1):  # workers that start together race to make a database's tables
            try:
                sampler = optuna.samplers.RandomSampler()  # never asked: each worker has its own proposals
                self._study = quiet_study(
                    storage=self._opened(name), study_name=name, load_if_exists=True, sampler=sampler
                )
                return
            except Exception as error:
                if self._storage is None:
                    log.info("this search cannot be resumed: %s", error)
                    return
                if attempt == ATTEMPTS:
                    cause = str(error.__cause__ or error).strip().partition("\n")[0]
                    raise NautilusError(f"cannot use --storage: {cause}") from error
                time.sleep(0.2 + self.seed % 100 / 200)

    def _opened(self, name: str) -> Any:
        if self._storage and "://" in self._storage:
            return self._storage
        if not self._storage:
            Shelf("searches").folder.mkdir(mode=0o700, exist_ok=True)
        return JournalStorage(JournalFileBackend(self._storage or str(Shelf("searches").folder / f"{name}.log")))

    def news(self) -> tuple[list[Trial], list[tuple[str, str]]]:
        finished, claimed = [], []
        for entry in self._study.get_trials(deepcopy=False) if self._study else ():
            if entry.number in self._seen:
                continue
            match entry.user_attrs:
                case {"trial": trial}:
                    self._seen.add(entry.number)
                    with suppress(ValueError):
                        finished.append(Trial.from_json(trial))
                case {"claim": [str(stage), str(name), str(host), int(process), float(at)]}:
                    if time.time() - at < CLAIM_SECONDS and (host != socket.gethostname() or _is_alive(process)):
                        claimed.append((stage, name))
        return finished, claimed

    def claim(self, stage: str, choice: Choice) -> None:
        if self._study:
            entry = self._held[stage, label(choice)] = self._study.ask()
            self._seen.add(entry.number)
            entry.set_user_attr("claim", [stage, label(choice), socket.gethostname(), os.getpid(), time.time()])

    def finish(self, trial: Trial) -> None:
        if self._study:
            entry = self._held.pop((trial.stage, trial.label), None) or self._study.ask()
            self._seen.add(entry.number)
            entry.set_user_attr("trial", trial.to_json())
            self._study.tell(entry, trial.us, None if trial.us else optuna.trial.TrialState.FAIL)


def _is_alive(process: int) -> bool:
    return os.path.exists(f"/proc/{process}")
