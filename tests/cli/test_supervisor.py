import json
import sys

import pytest
import torch

from nautilus.cli.supervised import SupervisedLedger
from nautilus.cli.supervisor import CRASHED, RUNNING, supervise
from nautilus.errors import NautilusError
from tests.tuning.machines import Searched, Simulated, row_sums

CHILD = f"""
import os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
crashes = len(list(folder.glob("{CRASHED}*")))
if crashes == 2:
    sys.exit(7)
(folder / "{RUNNING}").touch()
time.sleep(600) if crashes else os.kill(os.getpid(), 9)
"""


def test_a_child_is_started_again_after_a_crash_and_after_a_hang():
    assert supervise([sys.executable, "-c", CHILD], hang_seconds=0.5) == 7


def test_a_death_that_no_candidate_caused_is_an_error():
    with pytest.raises(NautilusError, match="SIGKILL"):
        supervise([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"])


def test_the_next_child_goes_on_without_the_candidate_that_was_running(tmp_path):
    def dying(kernel):
        if machine.timed == 3:
            (tmp_path / f"{CRASHED}0").write_text((tmp_path / RUNNING).read_text())
            raise SystemExit
        return 60.0

    searched, machine = Searched(row_sums, torch.randn(6, 200)), Simulated(dying)
    with pytest.raises(SystemExit):
        searched.tune(machine, ledger=SupervisedLedger(None, tmp_path))
    searched.tune(Simulated(seconds_a_trial=1), ledger=SupervisedLedger(None, tmp_path))
    trials = searched.record().trials
    assert [trial.to_json() for trial in trials if not trial.us] == [json.loads((tmp_path / f"{CRASHED}0").read_text())]
    assert [trial.us for trial in trials[:2]] == [60, 60]
