"""Runs a search in a child process, and starts it again when a candidate crashes or hangs it.

The two share a folder. The child keeps a note there of the candidate that is on the device. If the child dies, the
note stays, and the next child counts that candidate as crashed.
"""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nautilus.cli.problems import DEVICE_LOST
from nautilus.errors import NautilusError

RUNNING, BEGAN, CRASHED = "running.json", "began-", "crashed-"
MOST_STARTS, HANG_SECONDS = 12, 60.0


def supervise(command: Sequence[str], hang_seconds: float = HANG_SECONDS) -> int:
    """The exit status of `command`, which is given the shared folder as one more argument."""
    with tempfile.TemporaryDirectory(prefix="nautilus-") as name:
        folder = Path(name)
        for start in range(MOST_STARTS):
            status = _run([*command, name], folder / RUNNING, hang_seconds)
            if status < 0 and status != -signal.SIGTERM and (folder / RUNNING).exists():
                (folder / RUNNING).rename(folder / f"{CRASHED}{start}")
            elif status != DEVICE_LOST:
                if status < 0:
                    raise NautilusError(f"the search was ended by {signal.Signals(-status).name}")
                return status
            print("A candidate crashed or hung. Going on without it.", file=sys.stderr)
    raise NautilusError(f"gave up after {MOST_STARTS} candidates crashed or hung")


def _run(command: Sequence[str], note: Path, hang_seconds: float) -> int:
    # In a session of its own, the child hears each Ctrl-C once. It ends when its input closes, and so with us.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as child:
        passed = {n: signal.signal(n, lambda n, _: child.send_signal(n)) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return child.wait(min(1.0, hang_seconds))
                with suppress(FileNotFoundError):
                    if time.time() - note.stat().st_mtime > hang_seconds:
                        child.kill()
        finally:
            for number, handler in passed.items():
                signal.signal(number, handler)
