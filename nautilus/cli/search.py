"""`nautilus search`: from a spec to a kernel file."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any

from rich.console import Console

from nautilus import pipeline
from nautilus.cli.emit import MARK, Wrapper
from nautilus.cli.output import need_writable, write_output
from nautilus.cli.rehearsal import rehearse
from nautilus.cli.spec import Spec
from nautilus.errors import NautilusError
from nautilus.ir.target import Target
from nautilus.options import Options
from nautilus.report import Report
from nautilus.tuning.machine import Gpu
from nautilus.tuning.store import toolchain
from nautilus.tuning.tuner import Control, Progress

LONGEST_ALGEBRA = 200  # lines in a file's header


@dataclass(frozen=True)
class Found:
    file: Path
    usage: str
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
        fallbacks = (f"Left to PyTorch: {fallback}" for fallback in self.report.fallbacks)
        return "\n".join([f"Wrote {self.file}: {self.report.summary()}.", *fallbacks, self.timing, self.checked])

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.file), "gpu": self.gpu, "checked": self.checked, **report_json(self.report)}


def report_json(report: Report) -> dict[str, Any]:
    return asdict(report) | {name: getattr(report, name) for name in ("floor_us", "estimate_us", "measured_us")}


def search(spec: Spec, options: Options, target: Target, out: Path, force: bool, control: Control) -> Found:
    file = out / f"{spec.name}.py"
    if file.exists() and file.samefile(spec.path):
        raise NautilusError(f"{str(file)!r} is the spec itself; choose another --out")
    need_writable(file, MARK, force)
    gpu, setting = pipeline.gpu_of(target), pipeline.setting_for(options, target)
    timed = gpu != pipeline.NO_GPU and options.effort != "none"
    case = spec.case("cuda" if timed else "meta")
    traced = spec.trace(case)
    wrapper, program = Wrapper(spec.name, case, traced), traced.programs[0]
    if options.strict:
        pipeline.refuse_fallbacks(program)
    if timed:
        args = [argument.value for argument in traced.arguments[0]]
        with _interruptible(control.stop), _progress() as watch:
            machine, control = Gpu(pipeline.device_of(args)), replace(control, watch=watch)
            compiled, _ = pipeline.tuned(program, setting, args, machine, options.effort, control)
        unchecked = [space.program.name for space, d in compiled.decisions.items() if d.measured_us is None]
        checked = "Checked on the GPU against the algebra in float64, on fresh and hard inputs"
        checked += f", except for {', '.join(unchecked)}." if unchecked else "."
    else:
        compiled = pipeline.untimed(program, setting, gpu)
        checked = rehearse(spec, case, compiled, setting)
    found = Found(
        file, wrapper.usage, Report.of([compiled], target.name), gpu if gpu != pipeline.NO_GPU else None, checked
    )
    text = wrapper.file(compiled.linked, _header(spec, found))
    write_output(file, text, MARK, force)
    return found


def _header(spec: Spec, found: Found) -> str:
    algebra = found.report.algebra.splitlines()
    algebra[LONGEST_ALGEBRA:] = ["..."] * (len(algebra) > LONGEST_ALGEBRA)
    facts = [
        f"From {spec.path.name}: {found.report.summary()}.",
        found.timing,
        found.checked,
        f"Built with {toolchain()}.",
    ]
    sections = {"Mathematics": algebra, "Schedule": list(map(str, found.report.estimates))}
    shown = (f"{title}:\n" + indent("\n".join(lines), "  ") for title, lines in sections.items())
    return "\n\n".join([found.usage, "\n".join(facts), *shown])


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
                line += f", best {progress.best_us:.1f} µs, {progress.best_us / max(progress.floor_us, 1e-3):.2f}× the floor"
            status.update(line)
            if not console.is_terminal and time.monotonic() > shown + 3:
                console.print(line)
                shown = time.monotonic()

        yield watch
