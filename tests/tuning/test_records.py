import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nautilus.cli.cache import exported, import_records, listing
from nautilus.errors import NautilusError
from nautilus.tuning.records import Record
from nautilus.tuning.store import Shelf
from tests.tuning.machines import Simulated

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)
fuzz = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def record(rows):
    rows.tune(Simulated(seconds_a_trial=3))
    return rows.record()


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_a_record_survives_json(record):
    assert Record.from_json(json.loads(json.dumps(record.to_json()))) == record


@settings(fuzz, max_examples=150)
@given(data=st.data())
def test_a_record_with_any_part_replaced_is_a_miss_or_a_choice_of_the_space(rows, record, data):
    value = json.loads(json.dumps(record.to_json()))
    container, key = data.draw(st.sampled_from(list(places(value))))
    container[key] = data.draw(JSON)
    Shelf("records").write(record.name, value)
    found = rows.record()
    decision = found and found.replayed(rows.spaces[0])
    assert not decision or all(c in s.choices for s, c in zip(decision.plan.stages, decision.choices, strict=True))
    assert len(json.loads(json.dumps(exported()))["records"]) == bool(found)
    assert isinstance(listing(), str) == (found is None)


@fuzz
@given(content=st.binary(max_size=40) | JSON.map(lambda v: json.dumps({"format": 1, "records": [v]}).encode()))
def test_importing_rubbish_is_refused_in_words(tmp_path, content):
    (tmp_path / "export.json").write_bytes(content)
    with pytest.raises(NautilusError, match="cannot import"):
        import_records(tmp_path / "export.json")


@pytest.mark.parametrize("field", ["name", "plan", "program", "family", "knobs", "detail"])
def test_imported_records_run_no_code_and_stay_in_the_cache(rows, record, tmp_path, field):
    canary, value = tmp_path / "canary", record.to_json()
    code = f"\nopen({str(canary)!r}, 'w')\n"
    for part in (value, *value["winners"], *value["trials"]):
        if field in part:
            part[field] = {"name": "../../canary", "knobs": {code: 1}}.get(field, code)
    Shelf("records").write(record.name, None)
    (tmp_path / "export.json").write_text(json.dumps({"format": 1, "records": [value]}))
    with suppress(NautilusError):
        import_records(tmp_path / "export.json")
    (decision,) = rows.tune(Simulated(seconds_a_trial=3))
    assert decision.choices[0] in decision.plan.stages[0].choices
    assert not list(tmp_path.glob("canary*"))
