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
    knobs.compilation.listener = _build_host_code


def _build_host_code(*, src: Any, metadata: dict[str, Any], **_: Any) -> None:
    """A first launch runs a C compiler, and in Triton 3.6 one for each signature. Done here, it finds that on disk."""
    with suppress(Exception):  # the launch will do it again, and say what is wrong
        if not hasattr(driver.CudaUtils, "instance"):
            driver.CudaUtils()
        if hasattr(driver, "make_launcher"):
            driver.CudaLauncher(src, SimpleNamespace(**metadata))
