"""Elementwise work and windows that are read at several places, as by a stencil, and would be done again for each."""

from collections import defaultdict

from nautilus.ir.affine import linear
from nautilus.ir.algebra import Definition
from nautilus.ir.build import fresh_axis, substitute
from nautilus.ir.expr import Axis, Const, Expr, Load, Map, Tensor, walk
from nautilus.ir.ops import OPERATORS
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.digits import points_read
from nautilus.schedules.twins import meeting_their_terms

# Work is counted in additions.
LOADED, SPECIAL, STORED_BYTE, LAUNCH = 4, 8, 20, 1 << 26
MOST_TRACKED = 200  # with more elements than this behind it, a definition is about to be stored for its size


def cut_stencils(flow: Dataflow) -> None:
    """A definition with no product in it is stored as soon as its repeats cost more than writing and reading it."""
    steps, reading = list(flow.defined.values()), _Reading(flow)
    order, place = {step.tensor: n for n, step in enumerate(steps)}, 0
    extremes = meeting_their_terms(flow, ("max", "min"))  # a sum that is added up again may pass its stored maximum
    while place < len(steps):
        savings = {tensor: saved for tensor, saved in reading.add(steps[place]).items() if tensor not in extremes}
        best = max(savings, key=lambda tensor: (savings[tensor], order[tensor]), default=None)
        if best and savings[best] > 0:
            flow.stored.add(best)
            place = order[best]
        place += 1


class _Reading:
    """`behind` has the elements of unstored definitions that make one element of each, and `work` its cost."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.behind: dict[Tensor, set[Load]] = {}
        self.own: dict[Tensor, int] = {}
        self.work: dict[Tensor, float] = {}  # only of those with no product in them

    def add(self, step: Definition) -> dict[Tensor, float]:
        """What storing each definition behind `step` would save."""
        flow, tensor, nodes = self.flow, step.tensor, list(walk(step.body))
        loads = [node for node in nodes if isinstance(node, Load) and flow.is_inlined(node.tensor)]
        found = set() if tensor in flow.products else {element for load in loads for element in self._through(load)}
        self.behind[tensor] = found = found if len(found) <= MOST_TRACKED else set()
        self.own[tensor] = sum(_weight(node) * flow.volume(node) for node in nodes if node not in loads)
        repeats = self._repeats(step, found)
        self.work.pop(tensor, None)
        if tensor not in flow.products and all(load.tensor in self.work for load in loads):
            self.work[tensor] = self.own[tensor] + sum(self.own[t] * count for t, count in repeats.items())
        return {
            t: (count - 1) * self.work[t]
            - flow.size(t.numel) * (STORED_BYTE * t.dtype.itemsize + count * LOADED)
            - LAUNCH
            for t, count in repeats.items()
            if count > 1 and t.dtype.is_floating_point  # the bounds of loops are read from masks that are written out
        }

    def _through(self, load: Load) -> list[Load]:
        source = self.flow.defined[load.tensor]
        index: dict[Axis, Expr] = dict(zip(source.axes, load.args, strict=True))
        # Windows within windows may have axes of one name.
        inner = {axis for element in self.behind[load.tensor] for axis in element.free if axis not in index}
        index |= {axis: fresh_axis(axis.size) for axis in inner & load.free}
        moved = (substitute(element, index) for element in self.behind[load.tensor])
        return [element for element in (load, *moved) if isinstance(element, Load) and element.tensor in self.work]

    def _repeats(self, step: Definition, elements: set[Load]) -> dict[Tensor, float]:
        """How often each is computed. Passes over rows add nothing to a first reading, since a block keeps its rows."""
        repeats, passes = defaultdict[Tensor, float](float), defaultdict[Tensor, float](float)
        axes = step.axes
        outside = {element for element in elements if element.free.issubset(axes)}
        for element in sorted(elements, key=lambda element: element not in outside):
            if element.args == axes and element.tensor.shape == step.tensor.shape:
                repeats[element.tensor] += 1
                continue
            tensor, size = element.tensor, max(self.flow.size(element.tensor.numel), 1)
            # A pass whose result meets its terms again is one flat loop, which redoes what its digits share.
            splitting = element.free if tensor not in repeats else element.free.intersection(axes)
            share = points_read(element, splitting, self.flow.bucket) / size
            if element in outside:
                # In a plain index, more elements than it has are padding, or other parts of a join.
                plain = all(isinstance(atom, Axis) for index in element.args for atom in linear(index).terms)
                repeats[tensor] += max(min(self.flow.volume(element) / size, 1), 0 if plain else share)
            else:
                passes[tensor] = passes[tensor] + share if share > 1 else max(passes[tensor], share)
        return {t: passes[t] + repeats[t] if passes[t] > 1 else max(passes[t], repeats[t]) for t in {*repeats, *passes}}


def _weight(node: Expr) -> int:
    if isinstance(node, Axis | Const):
        return 0
    if isinstance(node, Map):
        return SPECIAL if OPERATORS[node.op].special and not isinstance(node.args[-1], Const) else 1
    return LOADED if isinstance(node, Load) else 1
