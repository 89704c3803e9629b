"""The program under construction, and what a lifting rule may do to it."""

import builtins
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nautilus.errors import Unsupported
from nautilus.frontend.names import Names
from nautilus.frontend.symbols import Symbols
from nautilus.frontend.values import Body, Patch, Shape, Value
from nautilus.ir.algebra import Definition, Origin, Step, Update
from nautilus.ir.build import cast
from nautilus.ir.expr import Tensor
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.sizes import Size


class EagerRejects(Unsupported):
    """The call is wrong in a way that fake tensors miss. It stays a call, so that it raises what eager raises."""


class Builder:
    """`offsets` has the storage offset that eager gives each tensor that is laid out as in eager.

    `persistent` has the inputs that the graph changes, and their later states.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.names = Names()
        self.symbols = Symbols(self.names)
        self.steps: list[Step] = []
        self.offsets: dict[Tensor, Any] = {}
        self.persistent: set[Tensor] = set()

    def tensor_like(self, fake: torch.Tensor, name: str, on_host: bool = False) -> Tensor:
        shape, strides = self.symbols.sizes(fake.shape), self.symbols.sizes(fake.stride())
        tensor = Tensor(self.names.fresh(name), shape, fake.dtype, strides, on_host or fake.device != self.device)
        self.offsets[tensor] = fake.storage_offset()
        return tensor

    def writable_like(self, fake: torch.Tensor, name: str) -> Tensor:
        """As `tensor_like`, but dense where eager's elements would share memory."""
        tensor = self.tensor_like(fake, name)
        shared = any(stride == 0 and size != 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        return Tensor.dense(tensor.name, tensor.shape, tensor.dtype) if shared and tensor.numel != 0 else tensor

    def define(self, tensor: Tensor, body: Body, origin: Origin) -> Value:
        term = Value.over(tensor.shape, tensor.dtype, body).body
        self.steps.append(Definition(tensor, cast(term, arithmetic_type(tensor.dtype)), origin))
        return Value.of(tensor)


def own_name(name: str) -> str:
    """A name of our choosing, which hides none of Python's."""
    return f"{name}_out" if hasattr(builtins, name) else name


@dataclass(frozen=True)
class Operation:
    """One ATen call that a rule lifts. `fakes` are its results as eager makes them.

    `internal` marks a part of a larger operator, whose casts the user did not write, and `operands` the type in which
    that operator's own inputs came. `next_shape` is the shape that the result is at once given, if there is one.
    """

    builder: Builder
    fakes: Sequence[Any]
    name: str
    origin: Origin
    internal: bool = False
    operands: torch.dtype | None = None
    next_shape: Shape | None = None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.fakes[0].dtype
        return dtype

    @property
    def shape(self) -> Shape:
        return self.shape_of(0)

    def shape_of(self, which: int) -> Shape:
        return self.builder.symbols.sizes(self.fakes[which].shape)

    @property
    def on_host(self) -> bool:
        return bool(self.fakes[0].device != self.builder.device)

    def result(self, body: Body, which: int = 0, role: str = "") -> Value:
        """Define one of the operator's results."""
        fake = self.fakes[which]
        if self.on_host:
            return Value.over(self.shape_of(which), fake.dtype, lambda i: cast(body(i), arithmetic_type(fake.dtype)))
        return self.builder.define(self.builder.writable_like(fake, self._named(role)), body, self.origin)

    def part(self, role: str, shape: Sequence[Size], dtype: torch.dtype, body: Body) -> Value:
        """Define a dense tensor on the way to the results."""
        if self.on_host:
            return Value.over(shape, dtype, body)
        tensor = Tensor.dense(self.builder.names.fresh(self._named(role)), shape, dtype)
        return self.builder.define(tensor, body, self.origin)

    def as_reshape(self, part: Value) -> Value:
        """A contiguous result as the memory of a part that has another shape."""
        assert part.tensor is not None
        self.builder.offsets[part.tensor] = self.fakes[0].storage_offset()
        return part.reshaped(self.shape)

    def patched(self, base: Value, patch: Patch) -> Value:
        """The result as a copy of `base` with `patch` applied. `nautilus.frontend.inplace` removes needless copies."""
        if self.on_host:
            raise Unsupported("it writes to a tensor on another device")
        copy = self.result(base.at)
        assert copy.tensor is not None
        self.builder.steps.append(Update(copy.tensor, patch.axes, patch.index, patch.body, patch.mask, self.origin))
        if base.tensor in self.builder.persistent:
            self.builder.persistent.add(copy.tensor)
        return replace(copy, patched=(base, patch))

    def _named(self, role: str) -> str:
        return f"{self.name}_{role}" if role else own_name(self.name)
