"""A workload through each of the three ways in."""

import importlib
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.workload import Workload

SPEC = """from {suite} import WORKLOADS
from benchmarks.workload import Draw

{name} = WORKLOADS[{name!r}].fn


def get_inputs():
    return WORKLOADS[{name!r}].inputs(Draw("cuda", 0))
"""


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since Triton reads a kernel's source from its file."""
    return tempfile.TemporaryDirectory()


def compiled(workload: Workload, **options: Any) -> Callable[..., Any]:
    """`workload.way` is "decorator", "backend", or for a kernel file the workload's address, `SUITE:NAME`."""
    if workload.way == "decorator":
        return importlib.import_module("nautilus").compile(workload.fn, **options)
    if workload.way == "backend":
        return torch.compile(workload.fn, backend="nautilus", options=options)
    file, _ = write_kernel(Path(tempfile.mkdtemp(dir=_folder().name)), workload.way, workload.backward, **options)
    return getattr(importlib.import_module("nautilus.cli.spec").import_file(file), file.stem)


def write_kernel(folder: Path, address: str, backward: bool, **options: Any) -> tuple[Path, str]:
    """Gives the kernel file, and the generators that it uses."""
    from nautilus import pipeline
    from nautilus.cli.search import search
    from nautilus.cli.spec import Spec
    from nautilus.options import Options
    from nautilus.tuning.tuner import Control

    suite, name = address.split(":")
    path = folder / f"{name}_spec.py"
    path.write_text(SPEC.format(suite=suite, name=name))
    spec, target = Spec.load(f"{path}:{name}", backward=backward), pipeline.find_target(None)
    written = search([spec], Options.given(**options), target, folder / "found_kernels", False, Control())
    return written.file, "+".join(sorted({kernel.backend for kernel in written.findings[0].report.kernels}))
