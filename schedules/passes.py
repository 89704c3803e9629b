"""Reductions whose results meet a pass over themselves, as when the maxima of rows are centred."""

from collections import defaultdict

from nautilus.ir.expr import Axis, Const, Load, Tensor, outside_reductions, reduces, walk
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.digits import points_read
from nautilus.schedules.sharing import SMALL, terms_reduced
from nautilus.schedules.twins import meeting_their_terms

LEAST_SHRINKING = 4  # from here on, reading its terms again takes longer than writing a result and reading that twice


def cut_passed_reductions(flow: Dataflow) -> None:
    """Such a reduction is stored if it has a product in it, or if it is large and the pass flattens its axes.

    Any other pass shares its tiles with what follows, or the search of its region can store the reduction. One with a
    product in it is also stored where overlapping windows read it.
    """
    held: dict[Tensor, set[Load]] = {}
    passed: dict[Tensor, set[Tensor]] = {}
    largest: dict[Tensor, int] = {}  # that may be stored of the products in it, and 0 with none
    terms = defaultdict[Tensor, int](int)  # of the largest reduction in it
    meeting = meeting_their_terms(flow, ("max", "min", "sum"))  # stored, these would need their terms made twice
    for tensor, step in flow.defined.items():
        if tensor in flow.products:
            held[tensor], passed[tensor], largest[tensor] = set(), set(), flow.largest_plain(tensor)
            continue
        sources = flow.inlined_in(step)
        behind, read = set[Tensor]().union(*(passed[s] for s in sources)), flow.elements(held, walk(step.body))
        flow.stored.update(element.tensor for element in read if element.tensor in behind)
        reduced = [e for e in read if not e.free <= {*step.axes}] if reduces(step.body) else []  # a sort is no pass
        windowed = (e for e in reduced if points_read(e, e.free, flow.bucket) > flow.size(e.tensor.numel))
        flow.stored.update(element.tensor for element in windowed if largest[element.tensor])
        passed[tensor] = behind | {e.tensor for e in reduced if largest[e.tensor] or _flattens(e, step.axes)}
        held[tensor] = flow.elements(held, outside_reductions(step.body))
        largest[tensor] = max((largest[source] for source in sources if flow.is_inlined(source)), default=0)
        terms[tensor] = max([terms_reduced(flow, step), *(terms[s] for s in sources if flow.is_inlined(s))])
        most = largest[tensor] or (terms[tensor] > LEAST_SHRINKING * SMALL) * terms[tensor] // LEAST_SHRINKING
        first = reduces(step.body) or any(source.numel == tensor.numel for source in meeting.intersection(sources))
        if first and tensor not in meeting and flow.size(tensor.numel) <= most:
            held[tensor].add(Load(tensor, step.axes))


def _flattens(element: Load, axes: tuple[Axis, ...]) -> bool:
    return any(not isinstance(index, Axis | Const) and not index.free <= {*axes} for index in element.args)
