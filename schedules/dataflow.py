"""Who reads what in a program, where its matrix products are, and which tensors are stored so far."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from nautilus.ir.algebra import Definition, Program, Step, Update
from nautilus.ir.build import substitute
from nautilus.ir.expr import Expr, Load, Reduce, Tensor, is_map, outside_reductions, reduces, tensors_read, walk
from nautilus.ir.sizes import Bucket
from nautilus.schedules.digits import points_read
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.products import is_contraction, stored_value

THINNEST = 64  # a product with a dimension this thin waits for memory, and has arithmetic to spare
FEWEST_TAPS = 4
SHALLOWEST, LEAST_SHALLOW = 128, 1 << 20


def is_copy(step: Definition) -> bool:
    return isinstance(stored_value(step.body), Load)


def elements_read(value: Expr, bucket: Bucket) -> int:
    """Of the tensors that it is made from, whole."""
    return sum(bucket.typical(tensor.numel) for tensor in tensors_read(value))


class Dataflow:
    """`users` has the places in `steps` that read each tensor, and `products` the contraction that a definition is."""

    def __init__(self, program: Program, steps: list[Step]) -> None:
        self.bucket, self.size, self.steps = program.bucket, program.bucket.typical, steps
        self.defined = {step.tensor: step for step in steps if isinstance(step, Definition)}
        self.places = {step.tensor: place for place, step in enumerate(steps) if isinstance(step, Definition)}
        self.users: dict[Tensor, list[int]] = defaultdict(list)
        self.reads = [step.reads for step in steps]
        self.stored = {output for output in program.outputs if isinstance(output, Tensor)}
        self.handed_over = set[Tensor]()  # stored between rounds, which are not to be joined again
        for place, step in enumerate(steps):
            for tensor in self.reads[place]:
                self.users[tensor].append(place)
            if not isinstance(step, Definition):
                self.stored.update([step.tensor] if isinstance(step, Update) else self.reads[place])
        self.largest_given = max((self.size(t.numel) for t in self.users if t not in self.defined), default=0)
        self.products = {t: node for t, step in self.defined.items() if (node := self._product(step))}

    def _product(self, step: Definition) -> Reduce | None:
        """The contraction that a definition is, also where its multiplication is a definition of its own."""
        if not reduces(step.body):
            return None
        inline = Inliner()
        inline.bodies = {t: d for t in step.reads if (d := self.defined.get(t)) and is_map(d.body, "mul")}
        body = step.body if any(map(is_contraction, walk(step.body))) else inline(step.body)
        return next((node for node in walk(body) if isinstance(node, Reduce) and is_contraction(node)), None)

    def is_inlined(self, tensor: Tensor) -> bool:
        return tensor in self.defined and tensor not in self.stored

    def inlined_in(self, step: Definition) -> list[Tensor]:
        return list(filter(self.is_inlined, step.reads))

    def volume(self, node: Expr) -> int:
        return self.bucket.volume(node.free)

    def elements(self, held: Mapping[Tensor, set[Load]], nodes: Iterable[Expr]) -> set[Load]:
        """What `nodes` read of some unstored tensors. `held` has what one element of each definition reads of them."""
        found = (
            substitute(element, dict(zip(self.defined[node.tensor].axes, node.args, strict=True)))
            for node in nodes
            if isinstance(node, Load) and self.is_inlined(node.tensor)
            for element in held[node.tensor]
            if self.is_inlined(element.tensor)
        )
        return {element for element in found if isinstance(element, Load)}

    def operands(self, product: Tensor) -> list[Load]:
        return [node for node in walk(self.products[product]) if isinstance(node, Load)]

    def _largest_operand(self, product: Tensor) -> int:
        return max(map(self.volume, self.operands(product)), default=0)

    def is_expansive(self, product: Tensor) -> bool:
        return self.size(product.numel) > self.largest_plain(product)

    def largest_plain(self, product: Tensor) -> int:
        """The most elements that can be made of its operands without being expansive."""
        return 4 * sum(map(self.volume, self.operands(product)))

    def is_heavy(self, product: Tensor) -> bool:
        """Whether it uses each element of its operands so often that arithmetic bounds it."""
        return self.volume(self.products[product].body) > THINNEST * self._largest_operand(product)

    def is_shallow(self, product: Tensor) -> bool:
        """Whether the tensor cores compute it a few times over sooner than it is written and read."""
        node = self.products[product]
        large = self.size(product.numel) >= max(self._largest_operand(product), LEAST_SHALLOW)
        return large and node.operands is not None and self.size(node.axis.size) <= SHALLOWEST

    def slides(self, tensor: Tensor) -> bool:
        """Whether it sums over windows that overlap, as a product or term by term."""
        if total := self.products.get(tensor):
            loads = [o for o in self.operands(tensor) if any({total.axis} < index.free for index in o.args)]
        else:
            loads = [node for node in outside_reductions(self.defined[tensor].body) if isinstance(node, Load)]
        for source, count in Counter(load.tensor for load in loads).items():
            points = (points_read(load, load.free, self.bucket) for load in loads if load.tensor == source)
            if (total or count >= FEWEST_TAPS) and sum(points) >= 2 * self.size(source.numel):
                return True
        return False

    def end_of_epilogue(self, start: Tensor) -> Tensor:
        """The last and narrowest tensor that elementwise steps make of `start`, and through which all its uses pass."""
        best, waiting, worked = start, {start: list(self.users[start])}, False
        total = self.products.get(start)
        plain = total and len(frozenset.intersection(*(side.free for side in total.body.args))) <= 1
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
            # A copy would only give a plain product an awkward layout to write.
            worked |= not is_copy(step)
            idle = plain and not worked and step.tensor.dtype == best.dtype and step.tensor not in self.stored
            if len(waiting) == 1 and step.tensor.dtype.itemsize <= start.dtype.itemsize and not idle:
                best, worked = step.tensor, False
        return best
