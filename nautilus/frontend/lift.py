"""Lifting a functional ATen graph to the algebra, node by node."""

import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from nautilus.errors import InternalError, Unsupported
from nautilus.frontend.builder import Builder, EagerRejects, Operation, own_name
from nautilus.frontend.composites import note_of
from nautilus.frontend.convolutions import arrange_convolutions
from nautilus.frontend.decompositions import is_decomposed
from nautilus.frontend.inplace import in_place, without_dead_steps
from nautilus.frontend.names import identifier
from nautilus.frontend.nodes import (
    DTYPES,
    by_schema,
    device_of,
    dotted_name,
    fake_of,
    is_effect_token,
    origin_of,
    plain,
    reason_to_call,
    shares_memory,
    tensor_names,
)
from nautilus.frontend.rules import rule_for
from nautilus.frontend.rules.views import RESHAPES
from nautilus.frontend.scalars import float_expression
from nautilus.frontend.values import Index, Shape, Value, index_of, rounded
from nautilus.ir.algebra import Call, Input, Opaque, Program, Update, View, axes_of
from nautilus.ir.build import const, flatten, where
from nautilus.ir.expr import Expr, Tensor
from nautilus.ir.sizes import Bucket

aten = torch.ops.aten
_LARGEST_INLINED_CONSTANT = 16
_SEVERAL = (list, tuple)
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Lifted:
    """`program` takes the graph's arguments and then `constants`."""

    program: Program
    constants: tuple[Any, ...]
    device: torch.device


def lift(
    module: fx.GraphModule,
    name: str,
    input_names: Mapping[str, str] | None = None,
    floats: frozenset[str] = frozenset(),
    inference: bool = True,
) -> Lifted:
    """`input_names` renames placeholders, and `floats` lists those that hold a Python float in a tensor."""
    lifter = _Lifter(module)
    lifter.take_inputs(input_names or {}, floats)
    for node in module.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            lifter.visit(node)
    outputs = lifter.outputs(tree_leaves(module.graph.output_node().args))
    builder = lifter.builder
    program = Program(
        identifier(name), tuple(lifter.inputs), tuple(builder.steps), outputs, Bucket(builder.symbols.hints)
    )
    program = in_place(without_dead_steps(program), lifter.shared, outputs_may_alias=inference)
    if inference:
        program = arrange_convolutions(program, builder.names)
    return Lifted(program, tuple(lifter.constants), builder.device)


class _Lifter:
    """`values` holds what rules see of each node, and `stored` what calls see of it, once one has asked."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.builder = Builder(device_of(module.graph))
        self.names = tensor_names(module.graph)
        self.inputs: list[Input] = []
        self.constants: list[Any] = []
        self.values: dict[fx.Node, Any] = {}
        self.stored: dict[fx.Node, Any] = {}
        self.shared: set[Tensor] = set()

    def take_inputs(self, names: Mapping[str, str], floats: frozenset[str]) -> None:
        nodes = {node: names.get(node.name, node.name) for node in self.module.graph.find_nodes(op="placeholder")}
        symbols = {node: self.builder.symbols.bind(fake_of(node), name) for node, name in nodes.items()}
        for node, name in nodes.items():
            fake = fake_of(node)
            if self._holds(fake):
                for dim, (size, stride) in enumerate(zip(fake.shape, fake.stride(), strict=True)):
                    self.builder.symbols.bind(size, f"{name}_size{dim}")
                    self.builder.symbols.bind(stride, f"{name}_stride{dim}")
        for node, name in nodes.items():
            fake = fake_of(node)
            changed = any(user.target == aten.copy_.default and user.args[0] is node for user in node.users)
            if is_effect_token(node) or (changed and fake.device != self.builder.device):
                fake = None
            formal = symbols[node] or self._formal(fake, name, on_host=node.name in floats)
            self.inputs.append(formal)
            self._record(node, formal)
            if changed and isinstance(formal, Tensor):
                self.builder.persistent.add(formal)
            if isinstance(fake, int | torch.SymInt):
                with suppress(Unsupported):
                    self.values[node] = self.builder.symbols.size(fake)

    def visit(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self._constant(node)
        elif node.target is operator.getitem and isinstance(whole := self.values[node.all_input_nodes[0]], _SEVERAL):
            self.values[node] = whole[node.args[1]]  # type: ignore[index]
        elif node.target is not aten._assert_tensor_metadata.default:
            try:
                self.values[node] = self._lifted(node)
            except EagerRejects:
                self._call(node, None)
            except Unsupported as refusal:
                self._call(node, reason_to_call(node, str(refusal)))

    def outputs(self, results: list[Any]) -> tuple[Any, ...]:
        # Autograd tells tensors apart by identity, so each node is returned as an object of its own.
        owners = {stored: node for node, stored in self.stored.items() if node.op == "placeholder"}
        returned: dict[Any, Any] = {}
        for node in dict.fromkeys(result for result in results if isinstance(result, fx.Node)):
            stored = self._stored(node)
            if isinstance(stored, Tensor) and not stored.on_host and owners.setdefault(stored, node) is not node:
                stored = self._alias(node, self.values[node].tensor)
            returned[node] = stored
        return tuple(returned[result] if isinstance(result, fx.Node) else result for result in results)

    def _holds(self, fake: Any) -> bool:
        """Whether a kernel can read such a tensor."""
        if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided or fake.dtype not in DTYPES:
            return False
        return fake.device == self.builder.device or (fake.device.type == "cpu" and fake.ndim == 0)

    def _formal(self, fake: Any, name: str, on_host: bool = False) -> Tensor | Opaque:
        if self._holds(fake):
            with suppress(Unsupported):
                return self.builder.tensor_like(fake, name, on_host)
        return Opaque(self.builder.names.fresh(name))

    def _record(self, node: fx.Node, stored: Any) -> None:
        self.stored[node] = stored
        self.values.setdefault(
            node, tree_map(lambda leaf: Value.of(leaf) if isinstance(leaf, Tensor) else leaf, stored)
        )

    def _constant(self, node: fx.Node) -> None:
        held = operator.attrgetter(str(node.target))(self.module)
        small = type(held) is torch.Tensor and 0 < held.numel() <= _LARGEST_INLINED_CONSTANT
        if small and not held.is_meta and held.dtype in DTYPES:
            self.values[node] = Value.over(held.shape, held.dtype, lambda i: _chosen(held, i))
        else:
            self._record(node, self._extra_input(held))

    def _extra_input(self, held: Any) -> Tensor | Opaque:
        self.constants.append(held)
        self.inputs.append(formal := self._formal(held, "constant"))
        return formal

    def _lifted(self, node: fx.Node) -> Any:
        fake = fake_of(node)
        if isinstance(fake, int | torch.SymInt) and not isinstance(fake, bool):
            return self.builder.symbols.size(fake)
        args, kwargs = plain((node.args, node.kwargs), self.values.__getitem__)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value | Opaque)]
        from_device = any(isinstance(x, Value) and x.tensor is not None and not x.tensor.on_host for x in operands)
        if isinstance(fake, float | torch.SymFloat) and not from_device:
            return float_expression(node.target, args)
        rule = self._write_back if node.target == aten.copy_.default else rule_for(node.target)
        fakes = tree_leaves(fake)
        if rule is None or not fakes or not all(isinstance(result, torch.Tensor) for result in fakes):
            raise Unsupported("no rule lifts this operator")
        if any(isinstance(operand, Opaque) for operand in operands):
            raise Unsupported("it reads a value that kernels cannot: see the type, device and size of its arguments")
        for result in fakes:
            if result.dtype not in DTYPES or result.layout != torch.strided:
                raise Unsupported(f"kernels do not write tensors of {result.dtype} in {result.layout}")
            if from_device and result.device != self.builder.device:
                raise Unsupported(f"it copies to {result.device}")
        try:
            lifted = rule(self._operation(node, fakes), *by_schema(node.target, args, kwargs))
        except InternalError as misfit:
            raise Unsupported(str(misfit)) from misfit
        return list(lifted) if isinstance(lifted, tuple) else lifted

    def _operation(self, node: fx.Node, fakes: list[Any]) -> Operation:
        note, source = note_of(node), node.meta.get("original_aten")
        operands = note.operands if note else None
        # PyTorch's own passes also add casts, which come from no operator.
        added = source is None and node.target == torch.ops.prims.convert_element_type.default
        internal = operands is not None or added or is_decomposed(source)
        return Operation(
            self.builder, fakes, self.names[node], origin_of(node), internal, operands, self._next_shape(node)
        )

    def _next_shape(self, node: fx.Node) -> Shape | None:
        reshape = next((user for user in node.users if user.target in RESHAPES), None)
        return None if reshape is None else self.builder.symbols.sizes(fake_of(reshape).shape)

    def _write_back(self, op: Operation, target: Value, source: Value, _: bool) -> Value:
        """`copy_` to an input, which is how a functional graph ends if it changes one."""
        if target.tensor is None or target.tensor.on_host or target != Value.of(target.tensor):
            raise Unsupported("it writes through a view")
        axes = axes_of(target.shape)
        index = index_of(axes)
        self.builder.steps.append(
            Update(target.tensor, axes, index, rounded(source, index, op.dtype), origin=op.origin)
        )
        return target

    def _call(self, node: fx.Node, reason: str | None) -> None:
        args, kwargs = tree_map(self._argument, plain((node.args, node.kwargs), lambda argument: argument))
        fake, name = fake_of(node), own_name(self.names[node])
        several = isinstance(fake, _SEVERAL)
        results = tree_map(lambda leaf: None if several and leaf is None else self._formal(leaf, name), fake)
        function = dotted_name(node.target) or self._argument(node.target)
        call = Call(function, args, kwargs, tuple(tree_leaves(results)), reason, origin_of(node))
        self.builder.steps.append(call)
        if shares_memory(node):
            self.shared.update(call.reads + call.writes)
            self.shared.update(
                x.tensor for x in map(self.values.get, node.all_input_nodes) if isinstance(x, Value) and x.tensor
            )
        self._record(node, list(results) if several else results)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return self._stored(leaf)
        if isinstance(leaf, torch.SymInt):
            return self.builder.symbols.size(leaf)
        return leaf if isinstance(leaf, _PLAIN) else self._extra_input(leaf)

    def _stored(self, node: fx.Node) -> Any:
        """The node's value as a call takes it, laid out as in eager."""
        if node in self.stored:
            return self.stored[node]
        value, fake = self.values[node], fake_of(node)
        if node.op == "get_attr":
            self.stored[node] = self._extra_input(operator.attrgetter(str(node.target))(self.module))
        elif node.target is operator.getitem and isinstance(
            whole := self.stored.get(node.all_input_nodes[0]), _SEVERAL
        ):
            self.stored[node] = whole[node.args[1]]  # type: ignore[index]
        elif isinstance(value, Value) and fake.device == self.builder.device:
            self.stored[node] = self._in_memory(node, value)
        elif isinstance(value, Value | Expr | list):
            # Kernels compute a value of the host for themselves. It is made only now that something else needs it.
            self._call(node, None)
        else:
            self.stored[node] = value
        return self.stored[node]

    def _in_memory(self, node: fx.Node, value: Value) -> Tensor:
        base, fake = value.tensor, fake_of(node)
        if base is None or base.on_host or base not in self.builder.offsets:
            copy = self.builder.writable_like(fake, own_name(self.names[node]))
            self.values[node] = self.builder.define(copy, value.at, origin_of(node))
            return copy
        whole = value == Value.of(base) and self.builder.symbols.sizes(fake.stride()) == base.strides
        return base if whole else self._alias(node, base)

    def _alias(self, node: fx.Node, base: Tensor) -> Tensor:
        fake = fake_of(node)
        offset = self.builder.symbols.difference(fake.storage_offset(), self.builder.offsets.get(base, 0))
        view = self.builder.tensor_like(fake, re.sub(r"_\d+$", "", base.name) + "_view")
        self.builder.steps.append(View(view, base, offset))
        return view


def _chosen(table: torch.Tensor, index: Index) -> Expr:
    """An element of a small constant tensor."""
    with torch.utils._python_dispatch._disable_current_modes():
        numbers = [rounded(number, (), table.dtype) for number in table.flatten().tolist()]
    position, value = flatten(index, table.shape), numbers[-1]
    for at in reversed(range(len(numbers) - 1)):
        value = where(position <= const(at), numbers[at], value)
    return value
