"""The report as one web page that loads nothing and runs no script."""

from collections.abc import Sequence
from html import escape

from nautilus.cli.figures import Plot, dataflow
from nautilus.ir.algebra import Definition, Update
from nautilus.ir.expr import Map, Tensor, walk
from nautilus.ir.space import Space
from nautilus.ir.target import Target
from nautilus.report import Compiled, Report
from nautilus.tuning.records import Record, Records
from nautilus.tuning.reference import is_product_sum

MARK = "<!doctype html><!-- Written by `nautilus explain`, which will overwrite it. -->"
_STYLE = """
:root { color-scheme: light dark; --soft: #8882; --line: #888; --ours: #2a7fd4 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
pre { background: var(--soft); padding: .75rem; border-radius: 6px; overflow-x: auto; font-size: 13px }
.pair { display: flex; flex-wrap: wrap; gap: 2rem } figure { margin: 0; flex: 1 1 22rem; min-width: 0 }
figcaption { margin-bottom: .5rem } svg { max-width: 100%; height: auto } summary { cursor: pointer }
text { fill: currentColor; font-size: 12px } path { fill: none; stroke: var(--line) } .grid { stroke: var(--soft) }
rect { fill: Canvas; stroke: var(--line) } .kernel, .line { stroke: var(--ours); stroke-width: 2 }
.input { stroke-dasharray: 3 } .call { stroke: #d4772a; stroke-width: 2 } circle { fill: var(--ours) }
"""


def page(name: str, report: Report, parts: Sequence[Compiled], records: Records) -> str:
    body = [f"<h1>{escape(name)}</h1><p>{escape(report.summary())}.</p><h2>Before and after</h2>"]
    for part in parts:
        before = _figure("The algebra", dataflow(part.program))
        body.append(f"<div class=pair>{before}{_figure('What runs', dataflow(part.linked))}</div>")
    spaces = [(space, decision) for part in parts for space, decision in part.decisions.items()]
    times = [(s, d.measured_us or sum(choice.estimate_us for choice in d.choices)) for s, d in spaces]
    kind = "measured" if report.measured_us else "estimated"
    figures = [
        _figure(
            f"Roofline, with {kind} times. Masked terms count as work, so skipping them can beat the roof.",
            _roofline(times, records.setting.target),
        )
    ]
    found = [record for space, _ in spaces if (record := records.find(space))]
    figures += [_figure(f"Tuning of {r.program}", _history(r)) for r in found if any(t.us for t in r.trials)]
    if len(figures) == 1:
        figures.append(_figure("No tuning history: this function has not been tuned on this GPU.", ""))
    body.append(f"<h2>Speed</h2><div class=pair>{''.join(figures)}</div>")
    for title, entries in report.sections().items():
        body.append(f"<h2>{escape(title)}</h2><pre>{escape(chr(10).join(entries))}</pre>")
    body += ["<h2>Source</h2>"] * bool(report.kernels)
    for kernel in dict.fromkeys(report.kernels):
        body.append(f"<details><summary>{escape(kernel.name)}</summary><pre>{escape(kernel.source)}</pre></details>")
    policy = "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    head = f"<meta charset=utf-8><meta name=viewport content='width=device-width'>{policy}"
    return "\n".join([MARK, f"<html lang=en>{head}<title>{escape(name)}</title><style>{_STYLE}</style>", *body, ""])


def _figure(caption: str, picture: str) -> str:
    return f"<figure><figcaption>{escape(caption)}</figcaption>{picture}</figure>"


def _work(space: Space) -> tuple[float, float]:
    """The floating operations of a region, and the bytes of its inputs and outputs."""
    program = space.program
    nodes = list(walk(*(step.body for step in program.steps if isinstance(step, Definition | Update))))
    products = {node.args[0] for node in nodes if is_product_sum(node)}
    counted = [node for node in nodes if isinstance(node, Map) and node.dtype.is_floating_point and node.op != "cast"]
    operations = sum((1 + (n in products)) * program.bucket.volume(n.free) for n in counted)
    tensors = [value for value in (*program.inputs, *program.outputs) if isinstance(value, Tensor)]
    return operations, sum(program.bucket.typical(tensor.numel) * tensor.dtype.itemsize for tensor in tensors)


def _roofline(times: Sequence[tuple[Space, float]], target: Target) -> str:
    work = [(space.program.name, *_work(space), us) for space, us in times]
    points = [(flops / moved, flops / us / 1e6, name) for name, flops, moved, us in work if flops and moved and us]
    peak, rate = target.matrix_flops_per_us / 1e6, target.bytes_per_us / 1e6
    low, high = min([1.0, *(x for x, _, _ in points)]) / 2, max([peak / rate, *(x for x, _, _ in points)]) * 4
    roof = [(low, low * rate), (peak / rate, peak), (high, peak)]
    plot = Plot([*roof, *((x, y) for x, y, _ in points)], "operations a byte", "TFLOP/s", logarithmic_x=True)
    return plot.svg(roof, points, labelled=True)


def _history(record: Record) -> str:
    points = [(float(n), trial.us, trial.label) for n, trial in enumerate(record.trials, 1) if trial.us]
    best: list[tuple[float, float]] = []
    for n, us, _ in points if len({trial.stage for trial in record.trials}) == 1 else ():
        best += [(n, best[-1][1]), (n, min(us, best[-1][1]))] if best else [(n, us)]
    return Plot([(x, y) for x, y, _ in points], "trial", "µs").svg(best, points)
