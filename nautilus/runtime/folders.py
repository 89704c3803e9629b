"""Where Nautilus keeps its files."""

import os
from contextlib import suppress
from pathlib import Path


def cache_dir() -> Path:
    """`NAUTILUS_CACHE_DIR`, or `nautilus` in the user's cache folder.

    It is made private to the user if it is missing. Where it cannot be made, writes to it fail and reads miss.
    """
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.path.expanduser(os.environ.get("NAUTILUS_CACHE_DIR") or os.path.join(caches, "nautilus")))
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
