import sys
from textwrap import dedent

import pytest
from typer.testing import CliRunner

from nautilus.cli.app import app


@pytest.fixture
def nautilus(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def run(*words):
        alone = ["--no-isolate", "--effort", "none"] * (words[0] == "search")
        return CliRunner().invoke(app, [words[0], *alone, *map(str, words[1:])], catch_exceptions=False)

    return run


@pytest.fixture
def spec(tmp_path):
    """Writes a file that begins by importing torch."""

    def write(text, name="spec.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("import torch\n" + dedent(text), encoding="utf-8")
        return path

    return write
