"""Cutting a program into regions: groups of stored tensors, each written out down to other stored tensors."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import sympy

from nautilus.ir.algebra import Call, Definition, Program, Update, View, axes_of
from nautilus.ir.build import Rewriter, address, load, substitute, unflatten
from nautilus.ir.expr import Axis, Const, Expr, Load, Reduce, Series, Tensor, walk
from nautilus.ir.printer import show_program
from nautilus.ir.sizes import Bucket
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.ordered import is_elementwise, is_misplaced, ordered_axes
from nautilus.schedules.picks import with_picks
from nautilus.schedules.pieces import in_pieces
from nautilus.schedules.products import is_contraction
from nautilus.schedules.routing import routed
from nautilus.schedules.sharing import SMALL, span_of
from nautilus.schedules.storage import MOST_NODES, MOST_REDUCTIONS, planned_storage
from nautilus.schedules.updates import may_update_at_once

Member = Definition | Update
Part = list[Member] | View | Call
MOST_OUTPUTS, MOST_NUMBERS = 6, 64  # the tensors that one kernel stores, or the single numbers
FARTHEST_SIBLING = 4
LONG_PRODUCT = 1 << 32  # multiplications that take several times as long as a launch


def partition(program: Program) -> list[Program | View | Call]:
    """Regions and host steps in running order. No step of a region reads another step of it."""
    flow, inline = planned_storage(*routed(program)), Inliner()
    parts: list[Part] = []
    aliased = set[Tensor]()  # memory that has two names by now
    for position, step in enumerate(flow.steps):
        if isinstance(step, Update):
            index = tuple(map(inline, step.index))
            inlined = replace(step, index=index, body=with_picks(inline(step.body)), mask=inline(step.mask))
            for member in _safe_update(inlined, position):
                _place(member, parts, aliased, program.bucket, flow.handed_over)
        elif not isinstance(step, Definition):
            parts.append(step)
            aliased.update(step.reads, step.writes)
        elif step.tensor not in flow.stored:
            inline.bodies[step.tensor] = replace(step, body=inline(step.body))
        elif epilogue := _as_epilogue(replace(step, body=inline(step.body)), parts):
            _place(epilogue, parts, aliased, program.bucket, flow.handed_over)
            parts.append(View(step.tensor, epilogue.tensor))
            aliased.update((step.tensor, epilogue.tensor))
        else:
            for member in in_pieces(replace(step, body=with_picks(inline(step.body)))):
                _place(member, parts, aliased, program.bucket, flow.handed_over)
    return [region_of(part, program) if isinstance(part, list) else part for part in parts]


def _as_epilogue(step: Definition, parts: list[Part]) -> Definition | None:
    """An elementwise step in the shape of a product just before it, if it only reads that through a reshape."""
    own = step.tensor
    if own != Tensor.dense(own.name, own.shape, own.dtype) or not is_elementwise(step.body):
        return None
    recent = (other for part in parts[-1:] if isinstance(part, list) for other in part if other.tensor in step.reads)
    for other in recent:
        shape = other.tensor.shape
        if shape != own.shape and other.tensor.numel == own.numel and any(map(is_contraction, walk(other.body))):
            tensor = Tensor.dense(f"{own.name}__flat", shape, own.dtype)
            body = step.at(unflatten(address(tensor, axes_of(shape))[0], own.shape))
            loads = {node for node in walk(body) if isinstance(node, Load) and node.tensor == other.tensor}
            if loads == {load(other.tensor, axes_of(shape))}:
                return replace(step, tensor=tensor, body=body)
    return None


def _place(step: Member, parts: list[Part], aliased: set[Tensor], bucket: Bucket, apart: set[Tensor]) -> None:
    """Add `step` to a recent group whose kernel it can share, or else start a new one."""
    for part in parts[: -FARTHEST_SIBLING - 1 : -1]:
        if isinstance(part, Call):
            break
        members = [*part, step] if isinstance(part, list) else [step]
        if any(isinstance(member, Update) and member.tensor in aliased for member in members):
            break
        if isinstance(part, list):
            readable = [member for member in part if member.tensor not in apart]
            joining = _reading_through(readable, step) if isinstance(step, Definition) else step
            if _gains_from_sharing(part, joining, bucket):
                part.append(joining)
                return
        if not _independent(part if isinstance(part, list) else [part], step):
            break
    parts.append([step])


def _independent(group: Sequence[Member | View], step: Member) -> bool:
    reads = step.reads
    return not any(other.tensor in reads or step.tensor in other.reads for other in group)


def _gains_from_sharing(group: Sequence[Member], step: Member, bucket: Bucket) -> bool:
    if not _fit_together(group, step):
        return False
    theirs, mine = ({node for node in _nodes(side) if isinstance(node, Reduce)} for side in (group, [step]))
    elements = max(bucket.volume(member.axes) for member in (*group, step))
    if not theirs and not mine and elements <= SMALL and all(span_of(other) == span_of(step) for other in group):
        return True  # it saves a launch
    # A long product that only has an operand in common with the rest is faster alone, where cuBLAS may take it.
    terms = (bucket.volume(node.body.free) for node in theirs | mine if is_contraction(node))
    if theirs.isdisjoint(mine) and any(count >= LONG_PRODUCT for count in terms):
        return False
    return _have_in_common(group, step) and not _only_shares_scraps(group, step, bucket)


def _only_shares_scraps(group: Sequence[Member], step: Member, bucket: Bucket) -> bool:
    """Whether large results of unlike shapes have only small tensors in common, which is not worth a common grid."""
    sides = [
        {t for member in side for t in member.reads if bucket.typical(t.numel) > SMALL} for side in (group, [step])
    ]
    return all(sides) and sides[0].isdisjoint(sides[1]) and any(span_of(other) != span_of(step) for other in group)


def _safe_update(step: Update, position: int) -> list[Member]:
    """Blocks run in any order, so what an update reads of its own target elsewhere is first put aside."""
    axes = axes_of(axis.size for axis in step.axes)
    positional = dict(zip(step.axes, axes, strict=True))
    parts = [substitute(part, positional) for part in (step.body, step.mask, *step.index)]
    own = load(step.tensor, parts[2:]) if all(isinstance(i, Axis | Const) for i in parts[2:]) else None
    before: list[Member] = []
    for n, part in enumerate(parts):
        reads = [node for node in walk(part) if isinstance(node, Load) and node.tensor == step.tensor]
        if any(node is not own for node in reads):
            aside = Tensor.dense(f"{step.tensor.name}_next{position}_{n}", (a.size for a in axes), part.dtype)
            before.append(Definition(aside, part, step.origin))
            parts[n] = load(aside, axes)
    return [*before, replace(step, axes=axes, body=parts[0], mask=parts[1], index=tuple(parts[2:]))]


def _reading_through(group: Sequence[Member], step: Definition) -> Definition:
    """`step` computing for itself what it reads of `group`, where the block that stores a value has it at hand."""
    inline = Inliner()
    in_products = {n for node in walk(step.body) if is_contraction(node) for n in walk(node)}
    for other in group:
        if isinstance(other, Definition):
            loads = [node for node in walk(step.body) if isinstance(node, Load) and node.tensor == other.tensor]
            cheap = is_elementwise(other.body)

            def at_hand(node: Load, axes: tuple[Axis, ...] = other.axes, cheap: bool = cheap) -> bool:
                def same(index: Expr, axis: Axis) -> bool:
                    reduced = isinstance(index, Axis) and index not in step.axes and cheap and node not in in_products
                    return index is axis or axis.size == 1 or reduced

                return all(map(same, node.args, axes))

            if all(map(at_hand, loads)):
                inline.bodies[other.tensor] = other
    body = inline(step.body)
    return step if is_misplaced(body, step.axes) else replace(step, body=body)


def can_share_kernel(group: Sequence[Member], step: Member) -> bool:
    """Whether the two are independent, lie over nested sets of axes, and have work or memory traffic in common."""
    return _fit_together(group, step) and _have_in_common(group, step)


def _fit_together(group: Sequence[Member], step: Member) -> bool:
    members = [*group, step]
    widest = max(map(span_of, members), key=len)
    if len(members) > (MOST_OUTPUTS if widest else MOST_NUMBERS):
        return False
    if not (_independent(group, step) or may_update_at_once(group, step)):
        return False
    for member in members:
        # An update happens at every point of the kernel's axes.
        fits = span_of(member) == widest if isinstance(member, Update) else span_of(member) <= widest
        if not fits or member.tensor.numel == 0 or any(axis.size == 0 for axis in member.axes):
            return False
    ordered = ordered_axes(*(member.body for member in members))
    if len(ordered) > 1 or any(isinstance(m, Update) or span_of(m) != widest for m in members if ordered):
        return False
    nodes = _nodes(members)
    return len(nodes) <= MOST_NODES and sum(isinstance(node, Reduce) for node in nodes) <= MOST_REDUCTIONS


def _have_in_common(group: Sequence[Member], step: Member) -> bool:
    theirs, mine = _nodes(group), _nodes([step])
    products = any(map(is_contraction, theirs | mine))
    read = set() if products else {node.tensor for node in theirs if isinstance(node, Load)}
    return any(
        isinstance(n, Load | Reduce)
        and n.free
        and (n in theirs or (getattr(n, "tensor", None) in read and _same_rows(n, theirs)))
        for n in mine
    )


def _same_rows(node: Expr, others: set[Expr]) -> bool:
    """Whether a load among `others` differs from `node` only where one of the two runs over a reduction."""
    assert isinstance(node, Load)

    def agree(a: Expr, b: Expr) -> bool:
        return a is b or any(isinstance(index, Axis) and index.name[0] == "r" for index in (a, b))

    twins = (other for other in others if isinstance(other, Load) and other.tensor == node.tensor)
    return any(
        all(map(agree, node.args, twin.args)) and any(a is b for a, b in zip(node.args, twin.args, strict=True))
        for twin in twins
    )


def region_of(steps: Sequence[Member], whole: Program) -> Program:
    tensors = list(dict.fromkeys(tensor for step in steps for tensor in step.reads))
    outputs = tuple(step.tensor for step in steps if isinstance(step, Definition))
    nodes = list(walk(*(part for step in steps for part in _expressions(step))))
    sizes = [
        *(size for tensor in (*tensors, *outputs) for size in (*tensor.shape, *tensor.strides)),
        *(axis.size for step in steps for axis in step.axes),
        *(node.axis.size for node in nodes if isinstance(node, Reduce | Series)),
        *(node.value for node in nodes if isinstance(node, Const)),
    ]
    symbols = dict.fromkeys(
        s for size in sizes if isinstance(size, sympy.Expr) for s in sorted(size.free_symbols, key=str)
    )
    bucket = replace(whole.bucket, hints={symbol: whole.bucket.hints[symbol] for symbol in symbols})
    return Program(steps[-1].tensor.name, (*tensors, *symbols), tuple(steps), outputs, bucket)


def name_apart(name: str, steps: Sequence[Member]) -> str:
    """`name`, made longer until no tensor of `steps` has a name that starts with it."""
    while any(tensor.name.startswith(name) for step in steps for tensor in (*step.reads, *step.writes)):
        name += "x"
    return name


def _expressions(step: Member) -> list[Expr]:
    return [step.body, step.mask, *step.index] if isinstance(step, Update) else [step.body]


def _nodes(steps: Sequence[Member]) -> set[Expr]:
    return set(walk(*(part for step in steps for part in _expressions(step))))


def region_key(region: Program) -> str:
    """The same for regions that differ only in the names of their tensors."""
    tensors = [value for value in (*region.inputs, *region.outputs) if isinstance(value, Tensor)]
    names = {tensor: replace(tensor, name=f"t{n}") for n, tensor in enumerate(tensors)}
    rename = Rewriter(after=lambda node: Load(names[node.tensor], node.args) if isinstance(node, Load) else node)
    steps: list[Member] = []
    for step in region.steps:
        assert isinstance(step, Definition | Update)
        step = replace(step, tensor=names[step.tensor], body=rename(step.body))
        steps.append(
            replace(step, mask=rename(step.mask), index=tuple(map(rename, step.index)))
            if isinstance(step, Update)
            else step
        )
    inputs = tuple(names.get(value, value) if isinstance(value, Tensor) else value for value in region.inputs)
    text = show_program(Program("region", inputs, tuple(steps), ()))
    limits = [region.bucket.limit(symbol) for symbol in region.bucket.hints]
    return hashlib.sha256(f"{text}{limits}".encode()).hexdigest()[:32]
