"""Which definitions of a large program are stored whatever the schedule, so that the regions between stay small."""

import math
from collections import defaultdict
from collections.abc import Iterator

from nautilus.ir.algebra import Call, Definition, Program, Step, Update, View
from nautilus.ir.build import Rewriter
from nautilus.ir.expr import Expr, Load, Map, Reduce, Tensor, is_map, walk
from nautilus.schedules.products import is_contraction

MOST_NODES, MOST_REDUCTIONS, MOST_DEPTH = 300, 12, 80
WIDEST_RESULT = 576  # a product whose result is wider must compute its operand again for each tile of it
THINNEST = 64  # a product through a dimension this thin is cheap to compute again
MOST_SHARED_READS = 3


class Inliner:
    """Bodies with every definition in `bodies` written out."""

    def __init__(self) -> None:
        self.bodies: dict[Tensor, Definition] = {}

    def __call__(self, expr: Expr) -> Expr:
        def unrounded(node: Expr) -> Expr | None:
            if is_map(node, "cast") and isinstance(loaded := node.args[0], Load) and loaded.tensor in self.bodies:
                body = self.bodies[loaded.tensor].at([rewrite(index) for index in loaded.args])
                return node.with_args((body,))
            return None

        def written_out(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.tensor not in self.bodies:
                return node
            body = self.bodies[node.tensor].at(node.args)
            return body if body.dtype == node.dtype else Map("cast", (body,), node.dtype).with_args((body,))

        rewrite = Rewriter(unrounded, written_out)
        return rewrite(expr)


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


class _Storage:
    def __init__(self, program: Program, steps: list[Step]) -> None:
        self.size, self.steps = program.bucket.typical, steps
        self.defined = {step.tensor: step for step in steps if isinstance(step, Definition)}
        self.users: dict[Tensor, list[int]] = defaultdict(list)
        self.reads = [step.reads for step in steps]
        self.stored = {output for output in program.outputs if isinstance(output, Tensor)}
        for place, step in enumerate(steps):
            for tensor in self.reads[place]:
                self.users[tensor].append(place)
            if not isinstance(step, Definition):
                self.stored.update([step.tensor] if isinstance(step, Update) else self.reads[place])
        self.products = {t: node for t, step in self.defined.items() if (node := self._product(step))}

    def _product(self, step: Definition) -> Reduce | None:
        """The contraction that a definition is, also where its multiplication is a definition of its own."""
        inline = Inliner()
        inline.bodies = {t: d for t in step.reads if (d := self.defined.get(t)) and is_map(d.body, "mul")}
        if not any(isinstance(node, Reduce) for node in walk(step.body)):
            return None
        body = step.body if any(map(is_contraction, walk(step.body))) else inline(step.body)
        return next((node for node in walk(body) if isinstance(node, Reduce) and is_contraction(node)), None)

    def _is_expansive(self, tensor: Tensor) -> bool:
        operands = [node for node in walk(self.products[tensor]) if isinstance(node, Load)]
        return self.size(tensor.numel) > 4 * sum(self._volume(operand) for operand in operands)

    def _volume(self, node: Expr) -> int:
        return math.prod(self.size(axis.size) for axis in node.free)

    def _chains(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each product with the products that it reads, through unstored definitions."""
        behind: dict[Tensor, set[Tensor]] = {}
        for place, step in enumerate(self.steps):
            if isinstance(step, Definition):
                found = set().union(*(behind.get(t, ()) for t in self.reads[place] if t not in self.stored))
                if step.tensor in self.products:
                    yield from ((inner, step.tensor) for inner in sorted(found, key=lambda t: t.name))
                    found = {step.tensor}
                elif len(found) > MOST_REDUCTIONS:
                    self.stored.add(step.tensor)
                behind[step.tensor] = found

    def cut_between_products(self) -> None:
        """A product stays inside another where that saves the most, but never three deep."""

        def width(outer: Tensor) -> int:
            node = self.products[outer]
            operands = [self._volume(n) for n in node.body.args if node.axis in n.free]
            return max(1, self._volume(node.body) // max(1, *operands))

        def widest(outer: Tensor) -> int:
            return self.size(outer.shape[-1]) if outer.shape else 1

        def may_nest(inner: Tensor, outer: Tensor) -> bool:
            thin = self.size(self.products[outer].axis.size) <= THINNEST
            return widest(outer) <= WIDEST_RESULT or thin or self._is_expansive(inner)

        # Products that feed nothing but wide products are cut first, which keeps the chains of a residual stream short.
        inners, outers = set[Tensor](), set[Tensor]()
        pairs = sorted(self._chains(), key=lambda pair: -self.size(pair[0].numel) / max(widest(pair[1]), 1))
        for inner, outer in pairs:
            if may_nest(inner, outer) and inner not in outers and outer not in inners:
                inners.add(inner)
                outers.add(outer)
            else:
                self.stored.add(self._end_of_epilogue(inner))

    def _end_of_epilogue(self, start: Tensor) -> Tensor:
        """The last and narrowest tensor that elementwise steps make of `start`, and through which all its uses pass."""
        best, waiting = start, {start: list(self.users[start])}
        while waiting and not waiting.keys() & self.stored and all(waiting.values()):
            place = min(users[0] for users in waiting.values())
            step = self.steps[place]
            if not isinstance(step, Definition) or step.tensor.numel != start.numel:
                break
            nodes = list(walk(step.body))
            loaded = [node.tensor for node in nodes if isinstance(node, Load) and node.tensor in waiting]
            if len(loaded) > len(set(loaded)) or any(isinstance(node, Reduce) for node in nodes):
                break
            waiting = {t: rest for t, users in waiting.items() if (rest := [u for u in users if u != place])}
            waiting[step.tensor] = list(self.users[step.tensor])
            if len(waiting) == 1 and step.tensor.dtype.itemsize <= start.dtype.itemsize:
                best = step.tensor
        return best

    def cut_shared_work(self) -> None:
        """A product that several regions need is stored, unless it is larger than what it is made from."""
        sinks: dict[Tensor, set[object]] = defaultdict(set)
        for place in reversed(range(len(self.steps))):
            step = self.steps[place]
            own: set[object] = {place}
            if isinstance(step, Definition):
                tensor = step.tensor
                if len(sinks[tensor]) > 1 and tensor in self.products and not self._is_expansive(tensor):
                    self.stored.add(self._end_of_epilogue(tensor))
                own = {tensor.shape} if tensor in self.stored else set(list(sinks[tensor])[:2])
            for tensor in self.reads[place]:
                sinks[tensor] |= own

    def bound_regions(self) -> None:
        """Write bodies out as they come, and store an operand where one grows too large or would cross a mutation."""
        inline, roots = Inliner(), dict[Tensor, Tensor]()
        pending: dict[Tensor, set[Tensor]] = {}  # what each unstored definition that is still needed reads
        for place, step in enumerate(self.steps):
            if isinstance(step, View):
                roots[step.tensor] = roots.get(step.base, step.base)
            if isinstance(step, Definition | Update):
                while _is_too_large(body := inline(step.body)):
                    operands = [t for t in self.reads[place] if t in inline.bodies]
                    if not operands:
                        break
                    largest = max(operands, key=lambda t: sum(1 for _ in walk(inline.bodies[t].body)))
                    self.stored.add(largest)
                    del inline.bodies[largest]
                if isinstance(step, Definition) and step.tensor not in self.stored:
                    inline.bodies[step.tensor] = Definition(step.tensor, body)
                    direct = {roots.get(t, t) for t in self.reads[place]}
                    pending[step.tensor] = direct.union(*(pending.get(t, ()) for t in direct if t in inline.bodies))
            if changed := {roots.get(tensor, tensor) for tensor in mutated_by(step)}:
                for tensor in [t for t, sources in pending.items() if sources & changed]:
                    if self.users[tensor][-1] > place:
                        self.stored.add(tensor)
                        inline.bodies.pop(tensor, None)
            for tensor in self.reads[place]:
                if self.users[tensor][-1] == place:
                    pending.pop(tensor, None)


def _is_too_large(body: Expr) -> bool:
    depths: dict[Expr, int] = {}
    for node in walk(body):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    reductions = sum(isinstance(node, Reduce) for node in depths)
    return len(depths) > MOST_NODES or reductions > MOST_REDUCTIONS or depths[body] > MOST_DEPTH


def stored_tensors(program: Program, steps: list[Step]) -> set[Tensor]:
    storage = _Storage(program, steps)
    storage.cut_between_products()
    storage.cut_shared_work()
    storage.bound_regions()
    return storage.stored
