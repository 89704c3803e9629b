"""Expressions as Triton: the order of each tile's dimensions, the width of its integers, and its loads and stores."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from nautilus.codegen.descriptors import Transfer, transfer
from nautilus.codegen.interface import Parameter
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.survey import Survey
from nautilus.codegen.text import Names
from nautilus.codegen.triton import operators
from nautilus.codegen.triton.code import Code, Dims, call, constant, infix, select
from nautilus.errors import InternalError
from nautilus.ir.affine import Linear, linear
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, Tensor, is_const, is_map, walk
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.strides import contiguous_axis
from nautilus.ir.tile import Best, Collapse, Dot, First, Inside, Running, Store, Var

_LONGEST_OPERAND = 72  # a longer one gets a line of its own
_LONGEST_FP8_SUM = 128
_SHORTEST_RUN = 16


@dataclass
class Scope:
    """What the axes and variables that are set here are called, and where each axis's tile starts."""

    values: dict[Expr, Code] = field(default_factory=dict)
    starts: dict[Axis, Code] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    indices: dict[int, str] = field(default_factory=dict)  # the lines that only name a tile's indices

    def inner(self) -> "Scope":
        return Scope(dict(self.values), dict(self.starts))

    def needed_lines(self) -> list[str]:
        """The lines, less those of axes that only the copy engine uses, and so only by their starts."""
        unused = {
            at for at, name in self.indices.items() if not re.search(rf"\b{name}\b", "\n".join(self.lines[at + 1 :]))
        }
        return [line for at, line in enumerate(self.lines) if at not in unused]


def passed_as(dtype: torch.dtype) -> torch.dtype:
    """The type of the kernel parameter that carries a number of the host's."""
    return arithmetic_type(dtype) if dtype.is_floating_point else torch.int64 if dtype.itemsize > 2 else torch.int32


class Printer:
    """Prints the expressions of one kernel, and gathers the parameters that they need."""

    def __init__(self, ranges: Ranges, names: Names) -> None:
        self.kernel, self.ranges, self.names = ranges.kernel, ranges, names
        self.survey = Survey(self.kernel)
        self.parameters: dict[Parameter, str] = {}
        self.scope = Scope()
        self._printed: dict[Expr, Code] = {}
        self._temporaries = 0

    def held(self, *exprs: Expr) -> torch.dtype:
        """The type in which these, all of one type, are held together."""
        dtype = exprs[0].dtype
        return torch.int32 if dtype == torch.int64 and self.ranges.narrow(*exprs) else dtype

    def dims(self, axes: Iterable[Axis]) -> Dims:
        """The kernel's order, except that tiles shaped like the result of a dot lie as it does."""
        wanted = set(axes)
        span = tuple(axis for axis, tile in self.kernel.tiles.items() if tile > 1 and axis in wanted)
        return self.survey.products.get(frozenset(span), span)

    def parameter(self, value: Parameter, wish: str) -> str:
        if value not in self.parameters:
            self.parameters[value] = self.names.fresh(wish)
        return self.parameters[value]

    def named(self, code: Code) -> Code:
        """`code`, computed on a line of its own."""
        self._temporaries += 1
        name = self.names.fresh(f"t{self._temporaries}")
        self.scope.lines.append(f"{name} = {code.text}")
        return Code(name, code.dtype, code.dims)

    def begin_statement(self) -> None:
        self._printed.clear()

    def value(self, expr: Expr) -> Code:
        # Operands come first, so that a long chain does not recurse. An access takes its address apart by itself.
        for node in walk(expr, enter=lambda node: not isinstance(node, Fetch) and node not in self._printed):
            if node not in self._printed:
                self._printed[node] = self._node(node)
        return self._printed[expr]

    def operand(self, expr: Expr) -> Code:
        if len(self.value(expr).text) > _LONGEST_OPERAND:
            self._printed[expr] = self.named(self._printed[expr])
        return self._printed[expr]

    def _node(self, node: Expr) -> Code:
        match node:
            case Axis() | Var() if node in self.scope.values:
                return self.scope.values[node]
            case Const(value=bool() | int() | float()):
                return constant(node.value, self.held(node))
            case Const():
                return Code(
                    self.parameter(node.value, node.value.name if node.value.is_Symbol else "size"), self.held(node)
                )
            case Inside():
                return self.value(Map("lt", (node.axis, Const(node.axis.size, torch.int64)), torch.bool))
            case First():
                return self.scope.starts.get(node.axis, self.scope.values[node.axis]).to(self.held(node))
            case Map():
                return self._map(node)
            case Fetch():
                return self._fetch(node)
            case Collapse():
                return self._collapse(node)
            case Running():
                return self._running(node)
            case Best():
                return self._best(node)
            case Dot():
                return self._dot(node)
        raise InternalError(f"{self.kernel.name} cannot compute {node} here")

    def _together(self, codes: list[Code]) -> list[Code]:
        """Tiles along the same dimensions. Where they agree on an order already, none is transposed."""
        axes = {axis for code in codes for axis in code.dims}
        orders = {code.dims for code in codes if len(code.dims) == len(axes)}
        dims = orders.pop() if len(orders) == 1 else self.dims(axes)
        return [code.along(dims) for code in codes]

    def _map(self, node: Map) -> Code:
        codes = [self.operand(arg) for arg in node.args]
        if node.op == "cast":
            return operators.cast(codes[0], self.held(node))
        if node.op == "bitcast":
            return operators.bitcast(codes[0].to(node.args[0].dtype), node.dtype)
        first = 1 if node.op == "where" else 0
        dtype = self.held(*node.args[first:], *([node] if node.dtype == node.args[-1].dtype else []))
        codes = self._together(codes[:first] + [code.to(dtype) for code in codes[first:]])
        if node.op == "where":
            return select(*codes)
        if node in self.survey.rounded_quotients:
            shared = dtype == torch.float32 and len(self.kernel.span(node.args[1])) < len(self.kernel.span(node))
            return call("_divide_by_shared" if shared else "_divide", *codes)
        if dtype.is_floating_point:
            return operators.real(node.op, codes)
        return operators.integer(node.op, codes, [self.ranges.of(arg) for arg in node.args])

    def _collapse(self, node: Collapse) -> Code:
        tile = self.operand(node.args[0]).to(self.held(node, node.args[0]))
        if self.kernel.tiles[node.axis] == 1:
            return tile
        if node.axis not in tile.dims:
            tile = tile.spread(self.dims([*tile.dims, node.axis]), self.kernel.tiles)
        return operators.collapse(node.op, tile, tile.dims.index(node.axis))

    def _running(self, node: Running) -> Code:
        dims = self.dims(node.free)
        terms = [self.operand(term).to(node.dtype).spread(dims, self.kernel.tiles) for term in node.terms]
        return operators.scan(node.op, terms, dims.index(node.axis))

    def _best(self, node: Best) -> Code:
        """Triton sorts along the last dimension."""
        rows, tiles = self.dims(node.free - {node.rank}), self.kernel.tiles
        keys = self.operand(node.args[0]).to(node.dtype).spread((*rows, node.axis), tiles)
        best = Code(f"tl.topk({keys.text}, {tiles[node.rank]})", node.dtype, (*rows, node.rank))
        onto = node.args[1]
        return (
            best
            if isinstance(onto, Const)
            else call("_merge_sorted", self.operand(onto).spread(best.dims, tiles), best)
        )

    def _dot(self, node: Dot) -> Code:
        left, right, onto = node.args
        row, column = self.survey.sides(node)
        shapes = (left, (row, node.axis)), (right, (node.axis, column))
        arguments = [self.operand(side).spread(dims, self.kernel.tiles).text for side, dims in shapes]
        if not is_const(onto, 0):
            arguments.append(self.operand(onto).spread((row, column), self.kernel.tiles).text)
        if left.dtype == torch.float32:
            arguments.append(f'input_precision="{node.products.replace("leading", "tf32")}"')
        if left.dtype == torch.int8:
            return Code(f"tl.dot({', '.join(arguments)}, out_dtype=tl.int32)", torch.int32, (row, column))
        if left.dtype.itemsize == 1:  # the tensor cores keep only 14 bits of a sum of fp8 products
            arguments.append(f"max_num_imprecise_acc={min(self.kernel.tiles[node.axis], _LONGEST_FP8_SUM)}")
        product = Code(f"tl.dot({', '.join(arguments)})", torch.float32, (row, column))
        loaded = self.survey.assigned.get(left, left)
        shared = isinstance(loaded, Fetch) and (left.dtype.itemsize == 2 or contiguous_axis(loaded.offset) is node.axis)
        return product if shared or is_const(onto, 0) else call("_awaited", product)

    def _fetch(self, node: Fetch) -> Code:
        tensor = node.tensor
        if tensor.on_host:
            number = operators.cast(Code(self.parameter(tensor, tensor.name), passed_as(tensor.dtype)), tensor.dtype)
            return number if node.mask is TRUE else select(self.operand(node.mask), number, constant(0, tensor.dtype))
        if copy := self._transfer(tensor, node.offset, node.mask):
            descriptor, corner = self._corner(copy)
            reshape = f".reshape{copy.descriptor.box[-2:]}" if copy.leading else ""
            return Code(f"{descriptor}.load({corner}){reshape}", tensor.dtype, (copy.rows, copy.columns))
        quotient = self._shared_by_lanes(node) if self.survey.dots else None
        return self._repeated(node, quotient) if quotient else self._load(node)

    def _shared_by_lanes(self, node: Fetch) -> Expr | None:
        """The `axis // n` through which alone a load varies along an axis, as that of a block's scale does."""
        form = linear(node.offset)
        for atom in (atom for atom in form.terms if is_map(atom, "floordiv")):
            axis, run = atom.args
            if isinstance(axis, Axis) and isinstance(run, Const) and isinstance(run.value, int):
                whole = run.value >= _SHORTEST_RUN and self.kernel.tiles[axis] % run.value == 0
                alone = axis not in form.without(atom).expr().free | node.mask.free
                if whole and alone and self.ranges.starts_on(axis, run.value):
                    return atom
        return None

    def _repeated(self, node: Fetch, quotient: Expr) -> Code:
        """Loaded once for each run of lanes. Triton would load every lane, and stage an operand piecemeal."""
        axis, run = quotient.args
        assert isinstance(axis, Axis) and isinstance(run, Const)
        count, dtype, printed = self.kernel.tiles[axis] // run.value, self.held(quotient), self._printed
        runs, start = Code(f"tl.arange(0, {count})", torch.int32, (axis,)).to(dtype), self.scope.starts[axis]
        if start.number != 0:
            runs = infix(infix(start, "//", constant(run.value, start.dtype)).to(dtype), "+", runs)
        self._printed = {quotient: runs}
        few, self._printed = self.named(self._load(node)), printed
        shape, at = [self.kernel.tiles[own] for own in few.dims], few.dims.index(axis)
        apart = ", ".join([":"] * (at + 1) + ["None"] + [":"] * (len(shape) - at - 1))
        wide = *shape[:at], count, run.value, *shape[at + 1 :]
        return Code(f"tl.broadcast_to({few.text}[{apart}], {wide}).reshape({tuple(shape)})", few.dtype, few.dims)

    def _load(self, node: Fetch) -> Code:
        tensor, dims = node.tensor, self.dims(node.free)
        arguments = [self._address(tensor, node.offset, dims)]
        if node.mask is not TRUE:
            arguments += [self.operand(node.mask).along(dims).text, "0.0" if tensor.dtype.is_floating_point else "0"]
        if self.kernel.knobs.get("stream") and node in self.survey.streamed:
            arguments.append('eviction_policy="evict_first"')
        return Code(f"tl.load({', '.join(arguments)})", tensor.dtype, dims)

    def store(self, store: Store) -> None:
        tensor, lines = store.tensor, self.scope.lines
        value = self.operand(store.value).to(tensor.dtype)
        if not store.scatter and (copy := self._transfer(tensor, store.offset, store.mask, store=True)):
            descriptor, corner = self._corner(copy)
            value = value.spread((copy.rows, copy.columns), self.kernel.tiles)
            value = value.followed_by(f".reshape{copy.descriptor.box}") if copy.leading else value
            lines.append(f"{descriptor}.store({corner}, {value.text})")
            return
        dims = self.dims(store.offset.free | store.mask.free | store.value.free)
        dims = value.dims if len(value.dims) == len(dims) else dims
        mask = [] if store.mask is TRUE else [self.operand(store.mask).along(dims)]
        arguments = [Code(self._address(tensor, store.offset, dims), torch.int64), value.along(dims), *mask]
        if tensor in self.survey.fetched:  # several threads may hold one element: all must read it before one writes it
            arguments = [self.named(code) if "tl.load" in code.text else code for code in arguments]
            lines.append("tl.debug_barrier()")
        lines.append(call("tl.store", *arguments).text)

    def _address(self, tensor: Tensor, offset: Expr, dims: Dims) -> str:
        """The scalar terms move the base pointer, so that only the small remainder is computed in every lane."""
        form = linear(offset)
        lanes = Linear({atom: c for atom, c in form.terms.items() if self.kernel.span(atom)})
        pointer = Code(self.parameter(tensor, tensor.name), torch.int64)
        scalar = form.without(*lanes.terms).expr()
        if not is_const(scalar, 0):
            pointer = infix(pointer, "+", self.operand(scalar))
        if dims:
            offsets = self.operand(lanes.expr())
            pointer = infix(pointer, "+", offsets.spread(dims, self.kernel.tiles))
        return pointer.text

    def _transfer(self, tensor: Tensor, offset: Expr, mask: Expr, store: bool = False) -> Transfer | None:
        # The copy engine runs out of step with the threads, so it keeps away from what is both read and written.
        if not self.kernel.knobs.get("tma") or (tensor in self.survey.fetched and tensor in self.survey.stored):
            return None
        return transfer(tensor, offset, mask, self.ranges, store)

    def _corner(self, copy: Transfer) -> tuple[str, str]:
        descriptor = copy.descriptor
        starts = [*map(self.operand, copy.leading), self.scope.starts[copy.rows], self.scope.starts[copy.columns]]
        corner = ", ".join(start.to(torch.int32).bare().text for start in starts)
        return self.parameter(descriptor, f"{descriptor.tensor.name}_tiles"), f"[{corner}]"
