"""`nautilus cache`: the tuning records."""

import json
import shutil
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from nautilus.cli.output import write_output
from nautilus.errors import NautilusError
from nautilus.tuning.efforts import serving
from nautilus.tuning.records import FORMAT, Record, all_records, read_record, write_record
from nautilus.tuning.store import Shelf, toolchain
from nautilus.tuning.trials import LASTING

_SHELVES = ("records", "modules", "searches")


def listing() -> Table | str:
    table = Table("program", "GPU", "effort", "µs", "trials", "failures", "toolchain", box=None)
    for record in all_records():
        failures = sum(trial.outcome in LASTING for trial in record.trials)
        time, fits = (
            "-" if record.us is None else f"{record.us:.1f}",
            "this" if record.toolchain == toolchain() else "other",
        )
        cells = record.program, record.gpu, record.effort, time, len(record.trials), failures, fits
        table.add_row(*(Text("".join(filter(str.isprintable, str(cell)))) for cell in cells))
    return table if table.rows else f"No tuning records in {Shelf('records').folder.parent}."


def clear(*shelves: str) -> None:
    """Only our own subfolders go, since the cache folder may be one that holds other things."""
    for name in shelves or _SHELVES:
        if (folder := Shelf(name).folder).exists():
            shutil.rmtree(folder)


def exported() -> dict[str, Any]:
    return {"format": FORMAT, "records": [record.to_json() for record in all_records()]}


def export_records(path: Path, force: bool) -> int:
    everything = exported()
    write_output(path, json.dumps(everything), f'{{"format": {FORMAT}, "records": ', force)
    return len(everything["records"])


def import_records(path: Path) -> tuple[int, int]:
    """How many were taken, and how many the file has. None is taken unless all are sound, nor any over a better one."""
    try:
        match json.loads(path.read_bytes()):
            case {"format": version, "records": list(values)} if version == FORMAT:
                records = [Record.from_json(value) for value in values]
            case _:
                raise ValueError(f"it is not an export of tuning records of format {FORMAT}")
    except (ValueError, RecursionError) as error:
        raise NautilusError(f"cannot import {str(path)!r}: {error}") from None
    better = [new for new in records if not (old := read_record(new.name)) or new.effort in serving(old.effort)]
    if not all(map(write_record, better)):
        raise NautilusError(f"cannot write to {Shelf('records').folder}")
    if better:
        clear("modules")  # they were made without these records
    return len(better), len(records)
