import json
from pathlib import Path

import torch

from nautilus.runtime import cache_dir
from tests.cli.specs import refusal
from tests.tuning.machines import Searched, Simulated, row_sums


def test_records_travel_through_a_file_and_are_replayed(nautilus):
    searched, later = Searched(row_sums, torch.randn(6, 200)), Simulated()
    (won,) = searched.tune(Simulated(seconds_a_trial=2))
    assert "f32[6, 200]" in nautilus("cache").stdout
    assert "Wrote 1 record" in nautilus("cache", "export", "records.json").stdout
    (cache_dir() / "theirs").touch()
    nautilus("cache", "clear")
    assert [path.name for path in cache_dir().iterdir()] == ["theirs"]
    assert json.loads(nautilus("cache", "list", "--json").stdout)["records"] == []
    saved = Path("records.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert "Imported 1 of 1" in nautilus("cache", "import", saved).stdout
    assert searched.tune(later)[0].choices == won.choices
    assert later.timed == 0
    searched.tune(Simulated(seconds_a_trial=20), "full")
    assert "Imported 0 of 1" in nautilus("cache", "import", saved).stdout


def test_other_files_are_neither_imported_nor_overwritten(nautilus):
    Path("notes.json").write_text('{"format": 2, "records": []}')
    assert "format 1" in refusal(nautilus("cache", "import", "notes.json"))
    assert "No such file" in refusal(nautilus("cache", "import", "absent.json"))
    assert "--force" in refusal(nautilus("cache", "export", "notes.json"))
