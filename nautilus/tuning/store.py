"""Files in the cache folder. A write is atomic, and whatever goes wrong with one is a miss."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nautilus.runtime import cache_dir

log = logging.getLogger("nautilus.tuning")
MOST_BYTES = 64 * 1024**2


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def toolchain() -> str:
    """All that decides what code a choice stands for: the versions of torch and Triton, and our own source."""
    import triton

    package = Path(__file__).parent.parent
    # The stages are links in a checkout, which a recursive glob does not follow.
    folders = [path for path in package.iterdir() if path.is_dir() and path.name != "cli"]
    files = [*package.glob("*.py"), *(file for folder in folders for file in folder.rglob("*"))]
    ours = digest(*(file.read_bytes() for file in sorted(files) if file.suffix in (".py", ".cuh")))
    return f"torch {torch.__version__}, triton {triton.__version__}, nautilus {version()}+{ours[:12]}"


def version() -> str:
    try:
        return metadata.version("nautilus-compiler")
    except metadata.PackageNotFoundError:
        return "0"


def write_atomically(path: Path, text: str, mode: int = 0o600) -> None:
    """A reader sees the old file or the new one, even if this process is killed."""
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
        os.chmod(partial, mode)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


class Shelf:
    """One subfolder of the cache, which holds JSON values by name."""

    def __init__(self, name: str) -> None:
        self.folder = cache_dir() / name

    def read(self, name: str) -> Any:
        """The value, or None if it is missing or damaged, or if another user could have written it."""
        try:
            with (self.folder / f"{name}.json").open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    return None
                return json.loads(file.read(MOST_BYTES))
        except (OSError, ValueError, RecursionError):
            return None

    def write(self, name: str, value: Any) -> bool:
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self.folder / f"{name}.json", json.dumps(value, indent=1))
        except OSError as error:
            log.info("cannot write to the cache: %s", error)
            return False
        return True

    def names(self, prefix: str = "") -> Iterator[str]:
        with suppress(OSError):
            yield from sorted(path.stem for path in self.folder.glob(f"{prefix}*.json"))
