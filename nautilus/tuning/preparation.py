"""What builders do once, before they are forked."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton.backends.nvidia import driver
from triton.runtime.cache import triton_key

import nautilus.codegen  # noqa: F401


def prepare() -> None:
    triton_key()  # it hashes all of Triton
    if hasattr(driver, "make_launcher"):
        knobs.compilation.listener = _build_launcher


def _build_launcher(*, src: Any, metadata: dict[str, Any], **_: Any) -> None:
    """Triton 3.6 runs a C compiler at the first launch of each signature. Done here, the tuner finds it on disk."""
    with suppress(Exception):  # the launch will do it again, and say what is wrong
        driver.CudaLauncher(src, SimpleNamespace(**metadata))
