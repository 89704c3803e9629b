import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from nautilus.errors import NautilusError
from nautilus.runtime import cache_dir
from nautilus.tuning.records import all_records
from nautilus.tuning.shared import SharedLedger
from tests.tuning import children
from tests.tuning.machines import Simulated


@pytest.fixture
def postgres():
    """The URL of a server of our own, on loopback."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("needs PostgreSQL's server")
    pytest.importorskip("psycopg")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        user = children.NOBODY if os.geteuid() == 0 else None  # the server refuses to run as root
        os.chown(folder, user or -1, -1)

        def run(program, *args):
            command = [Path(initdb).resolve().with_name(program), "-D", f"{folder}/data", *args]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=120)

        run("initdb", "--no-sync", "--auth=trust", "--username=tester", "--locale=C", "--encoding=UTF8")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        yield f"postgresql://tester@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def ran(notes):
    return [json.dumps(candidate) for candidate in json.loads(notes.read_text())]


def test_two_workers_share_one_search_on_postgresql(spawn, postgres, tmp_path):
    barrier, notes = spawn.context.Barrier(2), [tmp_path / "first", tmp_path / "second"]
    caches = [cache_dir(), tmp_path / "other machine"]
    workers = [spawn(children.work, cache, postgres, note, barrier) for cache, note in zip(caches, notes, strict=True)]
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    first, second = (set(ran(note)) for note in notes)
    # Two may choose the same candidate at the same moment, which wastes a trial and does no harm.
    assert first - second and second - first
    (record,) = all_records()
    assert len(record.trials) > len(first)


def test_a_killed_worker_loses_only_its_current_trial(spawn, tmp_path):
    killed = spawn(children.work, cache_dir(), None, tmp_path / "killed", None, 5)
    killed.join(120)
    assert killed.exitcode == -signal.SIGKILL
    children.work(cache_dir(), None, tmp_path / "resumed")
    (*finished, current), resumed = ran(tmp_path / "killed"), ran(tmp_path / "resumed")
    assert len(finished) == 4
    assert not set(finished) & set(resumed)
    assert current in resumed
    assert len(next(all_records()).trials) == len(finished) + len(resumed)


def test_a_storage_that_breaks_does_not_cost_the_search(rows, tmp_path, caplog):
    journal = tmp_path / "journal"

    def watch(progress):
        if progress.trials == 2:
            journal.write_bytes(journal.read_bytes() + b'{"op_co')

    (decision,) = rows.tune(Simulated(), ledger=SharedLedger(str(journal)), watch=watch)
    assert decision.measured_us == 50
    assert "no longer shared" in caplog.text


def test_a_storage_that_cannot_be_opened_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("nautilus.tuning.shared.ATTEMPTS", 1)
    with pytest.raises(NautilusError, match=r"^cannot use --storage: .*No such file.*$"):
        SharedLedger(str(tmp_path / "missing" / "journal")).open(["region"])
