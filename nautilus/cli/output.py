"""Files that the commands write. Each begins with a mark, and a file without that mark is somebody else's."""

import os
from pathlib import Path

from nautilus.errors import NautilusError
from nautilus.tuning.store import write_atomically


def need_writable(path: Path, mark: str, force: bool) -> None:
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    special = path.exists() and not path.is_file()
    if special or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise NautilusError(f"cannot write {str(path)!r}")
    if path.exists() and not force and not path.read_text("utf-8-sig", errors="replace").startswith(mark):
        raise NautilusError(f"{str(path)!r} was not written by this command; pass --force to overwrite it")


def write_output(path: Path, text: str, mark: str, force: bool) -> None:
    need_writable(path, mark, force)
    path.parent.mkdir(parents=True, exist_ok=True)
    os.umask(umask := os.umask(0))
    write_atomically(path, text, 0o666 & ~umask)
