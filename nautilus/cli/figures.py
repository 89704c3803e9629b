"""Pictures as SVG: a program's dataflow, and plots."""

import math
from collections.abc import Sequence
from html import escape

import networkx as nx

from nautilus.ir.algebra import Call, Program
from nautilus.ir.expr import Tensor
from nautilus.ir.printer import show_type
from nautilus.ir.tile import Allocate, Launch, TileProgram

BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW, MOST_NODES, LONGEST_LABEL = 140, 24, 156, 42, 400, 21
WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 520, 320, 60, 44, 26
Point = tuple[float, float]


def _graph(program: Program | TileProgram) -> "nx.DiGraph[int]":
    graph: nx.DiGraph[int] = nx.DiGraph()
    writers: dict[Tensor, int] = {}
    for tensor in (value for value in program.inputs if isinstance(value, Tensor)):
        writers[tensor] = len(graph)
        graph.add_node(len(graph), name=tensor.name, kind="input", about=show_type(tensor))
    for step in (step for step in program.steps[:MOST_NODES] if not isinstance(step, Allocate)):
        node, kind, name = len(graph), "step", ", ".join(tensor.name for tensor in step.writes)
        if isinstance(step, Launch):
            kind, name = "kernel", step.kernel.name
        elif isinstance(step, Call):
            kind, name = "call", str(getattr(step.function, "name", step.function)).removeprefix("torch.ops.aten.")
        graph.add_node(node, name=name, kind=kind, about=", ".join(map(show_type, step.writes)))
        graph.add_edges_from((writers[tensor], node) for tensor in step.reads if tensor in writers)
        writers |= dict.fromkeys(step.writes, node)
    return graph


def dataflow(program: Program | TileProgram) -> str:
    """Top to bottom, each step just above the first that needs it, so that few edges are long."""
    graph = _graph(program)
    layers = [sorted(layer) for layer in nx.topological_generations(graph.reverse())][::-1]
    width = COLUMN * max(map(len, layers), default=1)
    at = {
        node: (width / 2 + COLUMN * (n - (len(layer) - 1) / 2) + 30, ROW * row + 2)
        for row, layer in enumerate(layers)
        for n, node in enumerate(layer)
    }
    shapes = []
    for source, sink in graph.edges:
        (x, top), (to, bottom) = at[source], at[sink]
        bow = 0.8 * COLUMN if bottom - top > ROW else 0  # around the boxes between
        bend = f"{x + bow},{top + BOX_HEIGHT + 9} {to + bow},{bottom - 9}"
        shapes.append(f'<path d="M{x},{top + BOX_HEIGHT} C{bend} {to},{bottom}"/>')
    for node, (x, y) in at.items():
        name, kind, about = (graph.nodes[node][key] for key in ("name", "kind", "about"))
        box = f'<rect class="{kind}" x="{x - BOX_WIDTH / 2}" y="{y}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="5"/>'
        shapes.append(
            f"<g><title>{escape(f'{name}: {about}')}</title>{box}{_text(x, y + 16, name[:LONGEST_LABEL])}</g>"
        )
    return _svg(width + 60, ROW * len(layers), shapes)


class Plot:
    """Axes that hold all of `extent`. The vertical one is logarithmic."""

    def __init__(self, extent: Sequence[Point], across: str, up: str, logarithmic_x: bool = False) -> None:
        self._across, self._up, self._logarithmic_x = across, up, logarithmic_x
        xs, ys = zip(*extent, strict=True)
        self._xs: Point = (min(xs), max(xs)) if logarithmic_x else (0, max(xs) + 1)
        self._ys = min(ys) / 1.5, max(ys) * 1.5

    def _x(self, value: float) -> float:
        return LEFT + _share(value, *self._xs, self._logarithmic_x) * (WIDTH - LEFT - MARGIN)

    def _y(self, value: float) -> float:
        return HEIGHT - BOTTOM - _share(value, *self._ys, True) * (HEIGHT - BOTTOM - MARGIN)

    def svg(self, line: Sequence[Point], dots: Sequence[tuple[float, float, str]], labelled: bool = False) -> str:
        base, shapes = HEIGHT - BOTTOM, []
        for x in _ticks(*self._xs) if self._logarithmic_x else range(0, int(self._xs[1]), int(self._xs[1] // 6) + 1):
            shapes += [
                f'<path class="grid" d="M{self._x(x)},{MARGIN} V{base}"/>',
                _text(self._x(x), base + 16, f"{x:g}"),
            ]
        for y in _ticks(*self._ys):
            shapes.append(f'<path class="grid" d="M{LEFT},{self._y(y)} H{WIDTH - MARGIN}"/>')
            shapes.append(_text(LEFT - 6, self._y(y) + 4, f"{y:g}", "end"))
        shapes += [_text((WIDTH + LEFT) / 2, HEIGHT - 6, self._across), _text(0, 12, self._up, "start")]
        if line:
            shapes.append(f'<path class="line" d="M{" L".join(f"{self._x(x)},{self._y(y)}" for x, y in line)}"/>')
        for x, y, name in dots:
            shapes.append(f'<circle cx="{self._x(x)}" cy="{self._y(y)}" r="4"><title>{escape(name)}</title></circle>')
            shift, anchor = (8, "start") if self._x(x) < WIDTH / 2 else (-8, "end")
            shapes += [_text(self._x(x) + shift, self._y(y) - 6, name, anchor)] * labelled
        return _svg(WIDTH, HEIGHT, shapes)


def _share(value: float, low: float, high: float, logarithmic: bool) -> float:
    return math.log(value / low) / math.log(high / low) if logarithmic else (value - low) / (high - low)


def _ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    marks = (step * 10.0**power for power in powers for step in ((1,) if high > 100 * low else (1, 2, 5)))
    return [mark for mark in marks if low <= mark <= high]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: float, height: float, shapes: Sequence[str]) -> str:
    return f'<svg width="{width}" height="{height}" viewBox="0 0 {width} {height}">{"".join(shapes)}</svg>'
