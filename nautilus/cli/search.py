"""`nautilus search`: from a spec to a kernel file."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any

import torch
from rich.console import Console

from nautilus import pipeline
from nautilus.cli.emit import MARK, Wrapper, kernel_file
from nautilus.cli.output import need_writable, write_output
from nautilus.cli.rehearsal import rehearse
from nautilus.cli.spec import Spec
from nautilus.errors import InternalError, NautilusError
from nautilus.frontend import Traced
from nautilus.ir.space import Setting
from nautilus.ir.target import Target
from nautilus.options import Options
from nautilus.report import REFUTED, Compiled, Report
from nautilus.tuning.machine import Gpu
from nautilus.tuning.store import toolchain
from nautilus.tuning.tensors import copy_of
from nautilus.tuning.tuner import Control, Progress

LONGEST_ALGEBRA = 200  # lines in a file's header


@dataclass(frozen=True)
class Finding:
    """What was found for one combination of the named `sizes`."""

    sizes: dict[str, int]
    wrapper: Wrapper
    parts: Sequence[Compiled]  # the forward pass, and any backward pass
    report: Report
    gpu: str | None
    checked: str

    @property
    def timing(self) -> str:
        report = self.report
        model = f"The cost model expects {report.estimate_us:.1f} µs, and the floor is {report.floor_us:.1f} µs."
        if report.measured_us is None:
            return f"Nothing was timed. {model}" if not any(e.measured_us for e in report.estimates) else model
        return f"Measured {report.measured_us:.1f} µs on {self.gpu}; the floor is {report.floor_us:.1f} µs."

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        summary = f"For {sizes}: " * bool(sizes) + f"{self.report.summary()}."
        fallbacks = (f"Left to PyTorch: {fallback}" for fallback in self.report.fallbacks)
        proofs = dict.fromkeys(kernel.proof or "" for kernel in self.report.kernels)
        return "\n".join([summary, *fallbacks, self.timing, self.checked, *proofs])

    def to_json(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "gpu": self.gpu, "checked": self.checked, **self.report.to_json()}


@dataclass(frozen=True)
class Written:
    file: Path
    findings: Sequence[Finding]

    def __str__(self) -> str:
        return "\n".join([f"Wrote {self.file}", *(indent(str(finding), "  ") for finding in self.findings)])

    def to_json(self) -> dict[str, Any]:
        *smaller, largest = (finding.to_json() for finding in self.findings)
        return {"file": str(self.file), **largest, "smaller_sizes": smaller}


def search(
    specs: Sequence[Spec], options: Options, target: Target, out: Path, force: bool, control: Control
) -> Written:
    """`specs` differ only in their named sizes. The budget is shared evenly among their passes."""
    spec = specs[-1]
    file = out / f"{spec.name}.py"
    if file.exists() and file.samefile(spec.path):
        raise NautilusError(f"{str(file)!r} is the spec itself; choose another --out")
    need_writable(file, MARK, force)
    if control.seconds is not None:
        control = replace(control, seconds=control.seconds / len(specs) / (1 + spec.backward))
    findings = [_find(each, options, target, control) for each in specs]
    built = {finding.wrapper: [part.linked for part in finding.parts] for finding in findings}
    write_output(file, kernel_file(built, _header(spec, findings)), MARK, force)
    return Written(file, findings)


def _find(spec: Spec, options: Options, target: Target, control: Control) -> Finding:
    gpu, setting = pipeline.gpu_of(target), pipeline.setting_for(options, target)
    timed = gpu != pipeline.NO_GPU and options.effort != "none"
    case, traced = spec.lifted("cuda" if timed else "meta")
    wrapper, programs = Wrapper(spec, case, traced), [*traced.programs, *traced.backward]
    for program in programs if options.strict else ():
        pipeline.refuse_fallbacks(program)
    if timed:
        with _interruptible(control.stop), _progress() as watch:
            parts = _tuned(traced, wrapper, setting, options.effort, replace(control, watch=watch))
        unchecked = [s.program.name for part in parts for s, d in part.decisions.items() if d.measured_us is None]
        checked = "Checked on the GPU against the algebra in float64, on fresh and hard inputs"
        checked += f", except for {', '.join(unchecked)}." if unchecked else "."
    else:
        parts = [pipeline.untimed(program, setting, gpu) for program in programs]
        checked = rehearse(spec, case, parts, setting)
    report = Report.of(parts, target.name, verified=True)
    for proof in (kernel.proof for kernel in report.kernels if kernel.proof and REFUTED in kernel.proof):
        raise InternalError(f"{proof} This is a bug in Nautilus.")
    sizes = {name: given.shape[dim] for given in spec.inputs for dim, name in given.names.items()}
    return Finding(sizes, wrapper, parts, report, gpu if gpu != pipeline.NO_GPU else None, checked)


def _tuned(traced: Traced, wrapper: Wrapper, setting: Setting, effort: str, control: Control) -> list[Compiled]:
    args = [argument.value for argument in traced.arguments[0]]
    machine = Gpu(pipeline.device_of(args))
    forward, _ = pipeline.tuned(traced.programs[0], setting, args, machine, effort, control)
    if wrapper.gradients is None:
        return [forward]
    with torch.no_grad():
        args = wrapper.gradients.arguments(args, machine.load(forward.linked)(*map(copy_of, args)))
    return [forward, pipeline.tuned(traced.backward[0], setting, args, machine, effort, control)[0]]


def _header(spec: Spec, findings: Sequence[Finding]) -> str:
    algebra = findings[-1].report.algebra.splitlines()
    algebra[LONGEST_ALGEBRA:] = ["..."] * (len(algebra) > LONGEST_ALGEBRA)
    paragraphs = [findings[-1].wrapper.usage, f"From {spec.path.name}, with {toolchain()}."]
    paragraphs.append("Mathematics:\n" + indent("\n".join(algebra), "  "))
    for finding in findings:
        paragraphs += [str(finding), "Schedule:\n" + indent("\n".join(map(str, finding.report.estimates)), "  ")]
    return "\n\n".join(paragraphs)


@contextmanager
def _interruptible(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C ends the search with the best so far, and the second ends the command."""

    def interrupted(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def _progress() -> Iterator[Callable[[Progress], None]]:
    """One changing line on a terminal, and in a log a line every few seconds."""
    console, shown = Console(stderr=True, highlight=False), -float("inf")
    with console.status("Searching") as status:

        def watch(progress: Progress) -> None:
            nonlocal shown
            line = f"{progress.seconds:.0f} s, {progress.trials} candidates"
            if progress.best_us is not None:
                ratio = progress.best_us / max(progress.floor_us, 1e-3)
                line += f", best {progress.best_us:.1f} µs, {ratio:.2f}× the floor"
            status.update(line)
            if not console.is_terminal and time.monotonic() > shown + 3:
                console.print(line)
                shown = time.monotonic()

        yield watch
