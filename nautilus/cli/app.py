"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from nautilus.cli.problems import DEVICE_LOST, UserCodeFailed
from nautilus.errors import DeviceLost, NautilusError
from nautilus.options import Options

if TYPE_CHECKING:
    from nautilus.cli.spec import Spec

app = typer.Typer(
    help="Plain PyTorch mathematics in, tuned GPU kernels out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cache_app = typer.Typer(help="List, clear, export and import tuning records.", rich_markup_mode=None)
app.add_typer(cache_app, name="cache")


class Effort(StrEnum):
    none = "none"
    quick = "quick"
    full = "full"


class Backend(StrEnum):
    auto = "auto"
    triton = "triton"
    cuda = "cuda"


Address = Annotated[str, typer.Argument(metavar="FILE[:FUNCTION]", help="The spec.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="TYPE",
        help="One argument, as 'bf16[2,S,128]' or 'i64[8192]<50257'. Replaces get_inputs().",
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=SIZES", help="What to tune a named size for: S=4096 or S=512,4096."),
]
Backward = Annotated[bool, typer.Option("--backward", help="Include the backward pass.")]
TargetName = Annotated[
    str | None, typer.Option("--target", metavar="NAME", help="Such as sm_90a. By default this GPU, or else sm_90a.")
]
EffortOption = Annotated[
    Effort, typer.Option(case_sensitive=False, help="The cost model alone, about 10 s of tuning, or about 60 s.")
]
BackendOption = Annotated[
    Backend, typer.Option(case_sensitive=False, help="auto races both generators and library calls.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail where an operator would be left to PyTorch.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite a file that this command did not write.")]


@contextmanager
def _working() -> Iterator[None]:
    """An error is one line, and what the spec prints stays out of the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (NautilusError, OSError) as error:
        text = str(error) if isinstance(error, UserCodeFailed) else "error: " + " ".join(str(error).splitlines())
        print(text, file=sys.stderr, flush=True)
        if isinstance(error, DeviceLost):
            os._exit(DEVICE_LOST)  # freeing anything on that device would abort
        raise typer.Exit(1) from None


def _specs(address: str, inputs: list[str] | None, sizes: list[str] | None, backward: bool = False) -> list["Spec"]:
    """The spec at each combination of the named sizes, the largest last."""
    from nautilus.cli.inputs import parse_inputs
    from nautilus.cli.spec import Spec

    parsed = parse_inputs(inputs or (), sizes or ())
    spec = Spec.load(address, parsed[-1], backward)
    return [replace(spec, inputs=each) for each in parsed]


def _options(effort: Effort, backend: Backend, strict: bool = False) -> Options:
    return Options.given(effort=effort.value, backend=backend.value, strict=strict)


def _show(shown: Any) -> None:
    if isinstance(shown, str):
        print(shown)
    else:
        Console(highlight=False, width=None if sys.stdout.isatty() else 200).print(shown)


@app.command()
def search(
    spec: Address,
    inputs: Inputs = None,
    sizes: Sizes = None,
    target: TargetName = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where NAME.py goes.")] = Path("kernels"),
    effort: EffortOption = Effort.full,
    backend: BackendOption = Backend.auto,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Time to tune for, in place of the effort's.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="A database or a journal file, to share the search with others.")
    ] = None,
    backward: Backward = False,
    strict: Strict = False,
    force: Force = False,
    as_json: AsJson = False,
    isolate: Annotated[bool, typer.Option(help="Run in a child process, so that a crash costs one candidate.")] = True,
    supervisor: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Find fast kernels for a function, and write them to a file that does not need Nautilus."""
    with _working():
        if isolate and supervisor is None:
            from nautilus.cli.supervisor import supervise

            raise typer.Exit(supervise([sys.executable, "-P", "-m", "nautilus", *sys.argv[1:], "--supervisor"]))
        from nautilus import pipeline
        from nautilus.cli import search as searching
        from nautilus.cli.supervised import SupervisedLedger, end_with_supervisor
        from nautilus.tuning.shared import SharedLedger
        from nautilus.tuning.tuner import Control

        if supervisor:
            end_with_supervisor()
        ledger = SupervisedLedger(storage, supervisor) if supervisor else SharedLedger(storage)
        control = Control(budget, ledger=ledger)
        chosen, options = pipeline.find_target(target), _options(effort, backend, strict)
        found = searching.search(_specs(spec, inputs, sizes, backward), options, chosen, out, force, control)
    _show(json.dumps(found.to_json()) if as_json else str(found))


@app.command()
def explain(
    spec: Address,
    inputs: Inputs = None,
    sizes: Sizes = None,
    target: TargetName = None,
    backend: BackendOption = Backend.auto,
    backward: Backward = False,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels too.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Show the algebra, the rewrites, the kernels, what was pruned, and what is left to PyTorch. Nothing is run."""
    with _working():
        from nautilus import pipeline
        from nautilus.cli.explain import explanation

        chosen, largest = pipeline.find_target(target), _specs(spec, inputs, sizes, backward)[-1]
        report = explanation(largest, _options(Effort.none, backend), chosen, html, force)
    sources = dict.fromkeys(kernel.source for kernel in report.kernels if source)
    _show(json.dumps(report.to_json()) if as_json else "\n\n".join([str(report), *sources]))


@app.command()
def bench(
    spec: Address,
    inputs: Inputs = None,
    sizes: Sizes = None,
    kernel: Annotated[str | None, typer.Option(metavar="FILE[:FUNCTION]", help="A kernel to judge.")] = None,
    effort: EffortOption = Effort.quick,
    backend: BackendOption = Backend.auto,
    as_json: AsJson = False,
) -> None:
    """Check and time a spec under eager, Inductor and Nautilus, and a kernel from anywhere."""
    with _working():
        from nautilus.cli import bench as benching

        results = benching.bench(_specs(spec, inputs, sizes)[-1], _options(effort, backend), kernel)
    _show(json.dumps(asdict(results)) if as_json else results.table())
    raise typer.Exit(results.status)


@cache_app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_records()


@cache_app.command("list")
def list_records(as_json: AsJson = False) -> None:
    """List the tuning records."""
    from nautilus.cli.cache import exported, listing

    _show(json.dumps(exported()) if as_json else listing())


@cache_app.command()
def clear() -> None:
    """Remove the records, the finished modules and the journals of searches."""
    with _working():
        from nautilus.cli import cache as records

        records.clear()
    _show("Cleared the cache.")


@cache_app.command()
def export(file: Path, force: Force = False) -> None:
    """Write all tuning records to one JSON file."""
    with _working():
        from nautilus.cli.cache import export_records

        count = export_records(file, force)
    _show(f"Wrote {count} record{'s' * (count != 1)} to {file}.")


@cache_app.command("import")
def import_(file: Path) -> None:
    """Add the records of an exported file. No code in it is run."""
    with _working():
        from nautilus.cli.cache import import_records

        taken, count = import_records(file)
    _show(f"Imported {taken} of {count} records.")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(encoding="utf-8", errors="replace")  # µ and × in any locale
    app(prog_name="nautilus")
