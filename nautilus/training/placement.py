"""Laying out and ordering the sinks, so that those which compute the same expansive term share one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nautilus.ir.algebra import Definition, Program, Step, View, axes_of
from nautilus.ir.build import Rewriter, const, substitute
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, is_map, tensors_read, walk
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.schedules.regions import can_share_kernel
from nautilus.schedules.storage import mutated_by
from nautilus.training.expansive import unrounded
from nautilus.training.joint import Joint, fresh_name, live, outside_reductions, reduces
from nautilus.training.saving import Halves


def _sides(body: Expr) -> tuple[Expr, Expr] | None:
    """The computed and the loaded operand, if `body` is a matrix product of two such."""
    if isinstance(body, Reduce) and is_contraction(body) and is_map(body.body, "mul"):
        computed, loaded = sorted(body.body.args, key=lambda side: isinstance(stored_value(side), Load))
        if isinstance(stored_value(loaded), Load) and loaded.free - computed.free:
            return computed, loaded
    return None


def orient_products(joint: Joint) -> Joint:
    """Write each product among the sinks with the rows of its computed operand before the columns of its loaded one.

    If a copy is all that reads it, the product is stored as that copy is.
    """
    readers: dict[Tensor, list[Step]] = defaultdict(list)
    for step in joint.steps:
        for tensor in step.reads:
            readers[tensor].append(step)
    backward = {tensor for step in joint.backward for tensor in step.writes}
    homes: dict[Tensor, tuple[Tensor, list[int]]] = {}
    sinks: list[Tensor] = []

    def moved(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in homes:
            home, order = homes[node.tensor]
            return Load(home, tuple(node.args[dim] for dim in order))
        return node

    def oriented(step: Step) -> Iterator[Step]:
        if not isinstance(step, Definition) or step.tensor in homes:
            yield from [step] * (not isinstance(step, Definition))
            return
        step = replace(step, body=redirect(step.body))
        if step.tensor not in joint.sinks or not _sides(step.body):
            yield step
            return
        while step.tensor not in joint.materialised and len(users := readers[step.tensor]) == 1:
            copy = _stored_as(step, users[0])
            if (
                copy is None
                or copy.tensor not in joint.definitions
                or (copy.tensor in backward) != (step.tensor in backward)
            ):
                break
            step = copy
        old, (computed, loaded) = step.tensor, _sides(step.body) or (step.body, step.body)
        order = sorted(
            range(len(old.shape)),
            key=lambda d: (
                step.axes[d] not in computed.free and old.shape[d] != 1,
                step.axes[d] not in loaded.free and old.shape[d] != 1,
            ),
        )
        new = replace(old, shape=tuple(old.shape[d] for d in order), strides=tuple(old.strides[d] for d in order))
        as_declared = old in joint.materialised or any(not isinstance(user, Definition) for user in readers[old])
        if new.strides[-1] != 1 and not as_declared:
            new = Tensor.dense(new.name, new.shape, new.dtype)
        if new != old or order != sorted(order):
            new = replace(new, name=joint.fresh(f"{old.name}_rows"))
        homes[old] = new, order
        sinks.append(new)
        axes = dict(zip((step.axes[dim] for dim in order), axes_of(new.shape), strict=True))
        assert isinstance(step.body, Reduce)
        yield replace(step, tensor=new, body=substitute(step.body.with_args((computed * loaded,)), axes))
        if new != old and as_declared:
            yield View(old, new)

    redirect = Rewriter(after=moved)
    return joint.mapped(oriented, sinks)


def _stored_as(step: Definition, user: Step) -> Definition | None:
    """`step` in the place of `user`, if that only narrows it or permutes its axes."""
    if not isinstance(user, Definition) or user.tensor.dtype.itemsize > step.tensor.dtype.itemsize:
        return None
    rounds_as_stored = unrounded(user.body) is user.body or user.body.args[0].dtype == user.tensor.dtype
    source = stored_value(unrounded(user.body))
    if not isinstance(source, Load) or not rounds_as_stored or user.tensor.numel != step.tensor.numel:
        return None
    if {index for index in source.args if index is not const(0)} != {axis for axis in user.axes if axis.size != 1}:
        return None
    return replace(step, tensor=user.tensor, body=step.at(source.args)) if user.body.dtype == step.body.dtype else None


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


def placed(halves: Halves, sinks: Collection[Tensor]) -> Halves:
    return replace(halves, forward=_placed(halves.forward, sinks), backward=_placed(halves.backward, sinks))


def _placed(program: Program, sinks: Collection[Tensor]) -> Program:
    steps, sinks = _with_statistics_inside(program, sinks)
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


def _with_statistics_inside(program: Program, sinks: Collection[Tensor]) -> tuple[list[Step], set[Tensor]]:
    """Each sink computes for itself the statistics of its own rows, so that the scheduler can fuse their loops."""
    changed = {tensor for step in program.steps for tensor in mutated_by(step)}
    statistics: dict[Tensor, Definition] = {}
    steps, found = list[Step](), set(sinks)
    for step in program.steps:
        if isinstance(step, Definition) and changed.isdisjoint([step.tensor, *step.reads]):
            rows = [tensor for tensor in step.reads if tensor in statistics]
            derived = bool(rows) and not reduces(step.body) and all(t.numel == step.tensor.numel for t in rows)
            if derived or step.tensor in sinks:
                inline, own = Inliner(), set(step.axes)
                loads = [node for node in walk(step.body) if isinstance(node, Load)]
                inline.bodies = {
                    t: statistics[t] for t in rows if all(_is_own_row(n, own) for n in loads if n.tensor == t)
                }
                step = replace(step, body=inline(step.body))
                found.add(step.tensor)
                if not _sides(step.body):
                    statistics[step.tensor] = step
        steps.append(step)
    return live(steps, program.outputs), found


def _is_own_row(statistic: Load, axes: set[Axis]) -> bool:
    return statistic.free <= axes


def _storing(
    program: Program, steps: list[Step], tensors: set[Tensor], groups: list[list[Definition]]
) -> Iterator[Step]:
    """`steps`, in which `tensors` are read through views. A tensor that has a view is stored whatever the schedule."""
    names = {value.name for value in program.inputs} | {tensor.name for step in steps for tensor in step.writes}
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
