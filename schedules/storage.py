"""Which definitions of a large program are stored whatever the schedule, so that the regions between stay small."""

from nautilus.ir.algebra import Call, Definition, Program, Step, Update, View
from nautilus.ir.expr import Expr, Reduce, Series, Tensor, reduces, walk
from nautilus.schedules.chains import cut_between_products
from nautilus.schedules.copies import cut_compared_copies, round_what_must_agree
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.ordered import is_misplaced
from nautilus.schedules.passes import cut_passed_reductions
from nautilus.schedules.picks import needs_stored_sums
from nautilus.schedules.rereading import cut_passed_windows, cut_repeated_products, cut_scrambled_products
from nautilus.schedules.rounds import cut_rounds
from nautilus.schedules.sharing import SMALL, cut_shared_maps, cut_shared_products
from nautilus.schedules.stencils import cut_stencils
from nautilus.schedules.updates import readers_first

MOST_NODES, MOST_REDUCTIONS, MOST_DEPTH = 300, 12, 80
MOST_READS_OF_A_SCAN = 256


def planned_storage(program: Program, stored: set[Tensor]) -> Dataflow:
    flow = Dataflow(program, readers_first(live_steps(program)))
    flow.stored |= stored
    cut_compared_copies(flow)
    rereading = cut_passed_windows, cut_repeated_products, cut_scrambled_products, cut_passed_reductions
    for cut in (cut_between_products, cut_shared_products, *rereading, cut_shared_maps, cut_rounds, cut_stencils):
        cut(flow)
    _bound_sharing_no_product(flow)
    round_what_must_agree(flow)
    return flow


def _bound_sharing_no_product(flow: Dataflow) -> None:
    """A product whose readers have been parted by now is stored too, and a bound may then not be needed."""
    before = set(flow.stored)
    _bound_regions(flow)
    bounded = set(flow.stored)
    cut_shared_products(flow)
    if flow.stored != bounded:
        flow.stored -= bounded - before
        _bound_regions(flow)


def mutated_by(step: Step) -> list[Tensor]:
    if isinstance(step, Call):
        name = step.function if isinstance(step.function, str) else "unknown_"
        in_place = any(part.endswith("_") for part in name.split(".")) or "out" in step.kwargs
        return step.reads if in_place else []
    return [step.tensor] if isinstance(step, Update) else []


def live_steps(program: Program) -> list[Step]:
    needed, live = set(program.outputs), []
    for step in reversed(program.steps):
        if isinstance(step, Update | Call) or step.tensor in needed:
            live.append(step)
            needed.update(step.reads)
    return live[::-1]


def _bound_regions(flow: Dataflow) -> None:
    """Write bodies out as they come, and store an operand where one grows too large or would cross a mutation."""
    inline, roots = Inliner(), dict[Tensor, Tensor]()
    pending: dict[Tensor, set[Tensor]] = {}  # what each unstored definition that is still needed reads
    for place, step in enumerate(flow.steps):
        if isinstance(step, View):
            roots[step.tensor] = roots.get(step.base, step.base)
        if isinstance(step, Definition | Update):
            while operand := _operand_to_store(step, body := inline(step.body), inline, flow):
                flow.stored.add(operand)
                del inline.bodies[operand]
            if isinstance(step, Definition) and step.tensor not in flow.stored:
                inline.bodies[step.tensor] = Definition(step.tensor, body)
                direct = {roots.get(t, t) for t in flow.reads[place]}
                pending[step.tensor] = direct.union(*(pending.get(t, ()) for t in direct if t in inline.bodies))
        if changed := {roots.get(tensor, tensor) for tensor in mutated_by(step)}:
            for tensor in [t for t, sources in pending.items() if sources & changed]:
                if flow.users[tensor][-1] > place:
                    flow.stored.add(tensor)
                    inline.bodies.pop(tensor, None)
        for tensor in flow.reads[place]:
            if flow.users[tensor][-1] == place:
                pending.pop(tensor, None)


def _operand_to_store(step: Definition | Update, body: Expr, inline: Inliner, flow: Dataflow) -> Tensor | None:
    """One that cannot stay written out in `body`, which is the step's."""
    operands = {tensor: inline.bodies[tensor].body for tensor in step.reads if tensor in inline.bodies}

    def nodes(tensor: Tensor) -> int:
        return sum(1 for _ in walk(operands[tensor]))

    if operands and _is_too_large(body):
        return max(operands, key=nodes)
    scanning = [tensor for tensor, operand in operands.items() if _has_series(operand)]
    if scanning and _misplaces(step, inline):
        return max(scanning, key=nodes)
    if scanning and _repeats_a_scan(body, flow):
        return min(scanning, key=lambda tensor: flow.size(tensor.numel))
    summing = [t for t in operands if reduces(operands[t])] if needs_stored_sums(body) else []
    return max(summing, key=lambda tensor: flow.size(tensor.numel), default=None)


def _repeats_a_scan(body: Expr, flow: Dataflow) -> bool:
    """Whether far more work reads one, all of which would then have to go along its axis in order."""
    smallest: dict[Expr, int] = {}  # of the scans that a node reads
    for node in walk(body):
        if isinstance(node, Series):
            smallest[node] = flow.volume(node)
        elif read := [smallest[arg] for arg in node.args if arg in smallest]:
            smallest[node] = min(read)
    return any(flow.volume(node) > max(SMALL, MOST_READS_OF_A_SCAN * size) for node, size in smallest.items())


def _has_series(*roots: Expr) -> bool:
    return any(isinstance(node, Series) for node in walk(*roots))


def _misplaces(step: Definition | Update, inline: Inliner) -> bool:
    if isinstance(step, Update):
        return _has_series(*map(inline, (step.body, step.mask, *step.index)))
    return _has_series(body := inline(step.body)) and is_misplaced(body, step.axes)


def _is_too_large(body: Expr) -> bool:
    depths: dict[Expr, int] = {}
    for node in walk(body):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    reductions = sum(isinstance(node, Reduce) for node in depths)
    return len(depths) > MOST_NODES or reductions > MOST_REDUCTIONS or depths[body] > MOST_DEPTH
