"""Whatever happens to the cache, a call gives the right result."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import nautilus
from nautilus import pipeline
from nautilus.runtime import cache_dir
from nautilus.tuning.records import all_records
from nautilus.tuning.store import digest
from tests.tuning import children
from tests.tuning.machines import Simulated


def status(process):
    process.join(120)
    return process.exitcode


def searches_of_a_call():
    with mock.patch.object(pipeline, "search", wraps=pipeline.search) as search:
        children.call(cache_dir())
    return search.call_count


def test_eight_processes_share_one_cache_and_a_ninth_searches_nothing(spawn):
    barrier = spawn.context.Barrier(8)
    assert list(map(status, [spawn(children.call_and_tune, cache_dir(), barrier) for _ in range(8)])) == [0] * 8
    assert len(list(all_records())) == 1
    assert not list(cache_dir().rglob(".partial*"))
    assert status(spawn(children.call_with_no_search, cache_dir())) == 0


def test_a_process_killed_in_a_write_leaves_no_entry(spawn):
    assert status(spawn(children.die_in_a_write, cache_dir())) == -signal.SIGKILL
    assert [path.name[:8] for path in (cache_dir() / "modules").iterdir()] == [".partial"]
    assert [searches_of_a_call(), searches_of_a_call()] == [1, 0]


@pytest.mark.parametrize("trouble", [children.with_a_full_disk, children.with_no_right_to_write])
def test_a_cache_that_takes_no_writes(spawn, tmp_path, trouble):
    assert status(spawn(trouble, tmp_path / "cache")) == 0
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_a_cache_folder_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    children.call_and_tune(tmp_path / "file")
    assert (tmp_path / "file").read_text() == ""


def with_other_source(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"source": "raise SystemExit"}))


def from_another_program(path):
    path.write_text(json.dumps({"source": "raise SystemExit", "digest": digest("other", "raise SystemExit")}))


def from_another_user(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, children.NOBODY, -1)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "empty": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(b"\x80\x04\xff\x00"),
    "deep": lambda path: path.write_text("[" * 100_000),
    "a later format": lambda path: path.write_text('{"format": 2}'),
    "writable by others": lambda path: path.chmod(0o666),
    "changed": with_other_source,
    "of another program": from_another_program,
    "of another user": from_another_user,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_module_is_a_miss_and_is_replaced(damage):
    children.call(cache_dir())
    DAMAGE[damage](*(cache_dir() / "modules").iterdir())
    assert [searches_of_a_call(), searches_of_a_call()] == [1, 0]


@pytest.mark.parametrize("damage", ["truncated", "a later format", "writable by others"])
def test_a_bad_record_is_a_miss_and_is_replaced(rows, damage):
    rows.tune(Simulated(seconds_a_trial=3))
    DAMAGE[damage](*(cache_dir() / "records").iterdir())
    assert rows.record() is None
    rows.tune(Simulated(seconds_a_trial=3))
    assert rows.record().us


def test_the_cache_is_private_whatever_the_umask():
    before = os.umask(0)
    try:
        children.call_and_tune(cache_dir())
    finally:
        os.umask(before)
    paths = [cache_dir(), *cache_dir().iterdir(), *cache_dir().rglob("*.json")]
    assert len(paths) == 6
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_first_calls_from_several_threads():
    functions = [lambda x: x.softmax(-1), lambda x: x.amax(0) + 1]
    pairs = [(function, nautilus.compile(function, interpret=True, strict=True)) for function in functions] * 3
    inputs = [torch.randn(6, 50) for _ in pairs]
    with ThreadPoolExecutor(len(pairs)) as threads:
        results = list(threads.map(lambda pair, x: pair[1](x), pairs, inputs))
    torch.testing.assert_close(results, [function(x) for (function, _), x in zip(pairs, inputs, strict=True)])
