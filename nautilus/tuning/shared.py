"""One search shared by several workers, or resumed by a later one, through Optuna's storage."""

import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock, JournalStorage

from nautilus.errors import NautilusError
from nautilus.ir.space import Choice
from nautilus.tuning.builds import label
from nautilus.tuning.ledger import Ledger
from nautilus.tuning.proposals import quiet_study
from nautilus.tuning.store import Shelf, digest, log
from nautilus.tuning.trials import Trial

CLAIM_SECONDS, ATTEMPTS = 120.0, 4
LOCK_SECONDS = 5  # after which the lock of a journal is taken from a worker that was killed


class SharedLedger(Ledger):
    """Each trial of the study is one candidate: running while a worker holds it, and then finished with its result.

    `storage` is a database URL or the path of a journal file. By default it is a journal in the cache.
    """

    def __init__(self, storage: str | None = None) -> None:
        self._storage, self.seed = storage, int.from_bytes(os.urandom(3))
        self._study: optuna.Study | None = None
        self._held: dict[tuple[str, str], optuna.Trial] = {}
        self._seen: set[int] = set()

    def open(self, regions: Sequence[str]) -> float:
        self._study, self._held, self._seen = None, {}, set()
        for attempt in range(1, ATTEMPTS + 1):  # workers that start together race to make a database's tables
            try:
                self._study = self._joined(f"nautilus-{digest(*regions)}")
                break
            except Exception as error:
                if self._storage is None:
                    log.info("this search cannot be resumed: %s", error)
                    break
                if attempt == ATTEMPTS:
                    raise NautilusError(f"cannot use --storage: {_cause(error)}") from error
                time.sleep(0.2 + self.seed % 100 / 200)
        return 0.0

    def _joined(self, name: str) -> Any:
        storage: Any = self._storage
        if storage is None:
            Shelf("searches").folder.mkdir(mode=0o700, exist_ok=True)
            storage = str(Shelf("searches").folder / f"{name}.log")
        if "://" not in storage:
            storage = JournalStorage(JournalFileBackend(storage, JournalFileSymlinkLock(storage, LOCK_SECONDS)))
        else:  # SQLAlchemy's default driver differs between its versions
            storage = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", storage)
        sampler = optuna.samplers.RandomSampler()  # never asked: each worker has its own proposals
        return quiet_study(storage=storage, study_name=name, load_if_exists=True, sampler=sampler)

    @contextmanager
    def _or_alone(self) -> Iterator[None]:
        """A full disk or a database that goes away must not cost the search."""
        try:
            yield
        except Exception as error:
            self._study = None
            log.warning("the search goes on, but is no longer shared or saved: %s", _cause(error))

    def news(self) -> tuple[list[Trial], list[tuple[str, str]]]:
        finished, claimed, entries = [], [], []
        with self._or_alone():
            entries = self._study.get_trials(deepcopy=False) if self._study else []
        for entry in entries:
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
        with self._or_alone():
            if self._study:
                entry = self._held[stage, label(choice)] = self._study.ask()
                self._seen.add(entry.number)
                entry.set_user_attr("claim", [stage, label(choice), socket.gethostname(), os.getpid(), time.time()])

    def finish(self, trial: Trial) -> None:
        with self._or_alone():
            if self._study:
                entry = self._held.pop((trial.stage, trial.label), None) or self._study.ask()
                self._seen.add(entry.number)
                entry.set_user_attr("trial", trial.to_json())
                self._study.tell(entry, trial.us, None if trial.us else optuna.trial.TrialState.FAIL)


def _cause(error: Exception) -> str:
    if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "psycopg":
        return "PostgreSQL needs `pip install 'nautilus-compiler[postgres]'`"
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _is_alive(process: int) -> bool:
    return os.path.exists(f"/proc/{process}")
