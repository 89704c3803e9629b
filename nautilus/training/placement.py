"""Ordering the sinks, so that those which compute the same expansive term share one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.ir.algebra import Definition, Program, Step, View, fresh_name, names_in
from nautilus.ir.expr import Load, Reduce, Tensor, outside_reductions, reduces, tensors_read, walk
from nautilus.ir.sizes import Bucket
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import can_share_kernel
from nautilus.schedules.storage import mutated_by
from nautilus.training.joint import Joint, live
from nautilus.training.saving import Halves


def gathered(steps: Sequence[Step], members: Sequence[Definition]) -> tuple[list[Step], list[Step]] | None:
    """The other steps, as those before and those after the last of `members`, if the others can wait for that one."""
    places = [place for place, step in enumerate(steps) if any(step is member for member in members)]
    before, after = list(steps[: places[0]]), list[Step]()
    late: set[Tensor] = set()
    for place, step in enumerate(steps[places[0] : places[-1] + 1], places[0]):
        waits = not late.isdisjoint(step.reads)
        if mutated_by(step) or (waits and (place in places or not isinstance(step, Definition | View))):
            return None
        if waits or place in places:
            late.update(step.writes)
        if place not in places:
            (after if waits else before).append(step)
    return before, [*after, *steps[places[-1] + 1 :]]


def placed(halves: Halves, joint: Joint) -> Halves:
    return replace(halves, forward=_placed(halves.forward, joint), backward=_placed(halves.backward, joint))


def _placed(program: Program, joint: Joint) -> Program:
    steps, sinks = _with_statistics_inside(program, joint)
    own = [step for step in steps if isinstance(step, Definition) and step.tensor in sinks]
    loops = [node for node in outside_reductions(*(step.body for step in own)) if isinstance(node, Reduce)]
    operands = (tensor for tensor in tensors_read(*loops) if tensor.dtype.is_floating_point and tensor.numel != 1)
    stored = {*operands, *(step.tensor for step in own)}
    groups: list[list[Definition]] = []
    for step in own:
        reductions = {node for node in walk(step.body) if isinstance(node, Reduce)}
        alike = (group for group in reversed(groups[-4:]) if not reductions.isdisjoint(walk(*(m.body for m in group))))
        home = next((group for group in alike if can_share_kernel(group, step)), None)
        if home and (apart := gathered(steps, [*home, step])):
            home.append(step)
            steps = [*apart[0], *home, *apart[1]]
        else:
            groups.append([step])
    return replace(program, steps=tuple(_storing(program, steps, stored, groups)))


def _with_statistics_inside(program: Program, joint: Joint) -> tuple[list[Step], set[Tensor]]:
    """A forward sink computes the statistics of its own rows for itself, so that the scheduler can fuse the loops."""
    statistics: dict[Tensor, Definition] = {}
    steps, found = list[Step](), set(joint.sinks)
    for step in program.steps:
        if isinstance(step, Definition) and step.tensor in joint.definitions and step.tensor not in joint.of_tangents:
            rows = [tensor for tensor in step.reads if tensor in statistics]
            derived = bool(rows) and not reduces(step.body) and all(t.numel == step.tensor.numel for t in rows)
            if derived or step.tensor in joint.sinks:
                inline, own = Inliner(), set(step.axes)
                loads = [node for node in walk(step.body) if isinstance(node, Load)]
                inline.bodies = {t: statistics[t] for t in rows if all(n.free <= own for n in loads if n.tensor == t)}
                step = replace(step, body=inline(step.body))
                found.add(step.tensor)
                if _is_statistic(step, program.bucket):
                    statistics[step.tensor] = step
        steps.append(step)
    return live(steps, program.outputs), found


def _is_statistic(step: Definition, bucket: Bucket) -> bool:
    along_rows = any(isinstance(n, Reduce) and not is_contraction(n) for n in outside_reductions(step.body))
    return along_rows and any(bucket.typical(t.numel) > bucket.typical(step.tensor.numel) for t in step.reads)


def _storing(
    program: Program, steps: list[Step], tensors: set[Tensor], groups: list[list[Definition]]
) -> Iterator[Step]:
    """`steps`, in which `tensors` are read through views. A tensor that has a view is stored whatever the schedule."""
    names = names_in(program.inputs, steps)
    anyway = {*program.outputs, *(t for step in steps if not isinstance(step, Definition) for t in step.reads)}
    followed = {step.tensor for group in groups for step in group[:-1]}
    views: list[Step] = []
    for step in steps:
        if isinstance(step, Definition) and step.tensor in tensors and step.tensor not in anyway:
            home = replace(step.tensor, name=fresh_name(f"{step.tensor.name}_stored", names))
            views.append(View(step.tensor, home))
            yield replace(step, tensor=home)
        else:
            yield step
        if followed.isdisjoint(step.writes):
            yield from views
            views = []
