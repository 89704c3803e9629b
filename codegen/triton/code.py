"""A piece of Triton source, with the type and the dimensions of the tile that it makes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from nautilus.codegen.text import float_literal, tuple_of
from nautilus.errors import Unsupported
from nautilus.ir.expr import Axis

Dims = tuple[Axis, ...]
_TYPES = {
    torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5",
    torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", torch.float64: "float64",
    torch.int8: "int8", torch.int16: "int16", torch.int32: "int32", torch.int64: "int64",
    torch.uint8: "uint8", torch.uint16: "uint16", torch.uint32: "uint32", torch.uint64: "uint64",
}  # fmt: skip
# How tightly Python binds each operator.
_COMPARISON, _UNARY, _ATOM = 0, 7, 8
_BINDING = {"|": 1, "^": 2, "&": 3, "<<": 4, ">>": 4, "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6}


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"Triton has no type for {dtype}")
    return f"tl.{_TYPES[dtype]}"


@dataclass(frozen=True)
class Code:
    """`dtype` is the type that Triton holds: int32 for an int64 that fits. `number` is the value of a constant."""

    text: str
    dtype: torch.dtype
    dims: Dims = ()
    binding: int = _ATOM
    number: Any = None

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def followed_by(self, suffix: str, **changes: Any) -> "Code":
        return replace(Code(self.within(_ATOM) + suffix, self.dtype, self.dims), **changes)

    def to(self, dtype: torch.dtype) -> "Code":
        if dtype == self.dtype:
            return self
        if type(self.number) is int and dtype in (torch.int32, torch.int64):
            return constant(self.number, dtype)
        return self.followed_by(f".to({type_name(dtype)})", dtype=dtype)

    def bits_as(self, dtype: torch.dtype) -> "Code":
        return self.followed_by(f".to({type_name(dtype)}, bitcast=True)", dtype=dtype)

    def bare(self) -> "Code":
        """A constant as a plain Python number, if Triton reads that as the same value beside a tile of its type."""
        if self.dtype == torch.float32 and self.number is not None:
            subnormal = 0 < abs(self.number) < torch.finfo(torch.float32).tiny
            plain = None if subnormal else float_literal(self.number)
        else:
            fits = self.dtype in (torch.int32, torch.int64) and self.number is not None and abs(self.number) < 2**31
            plain = str(self.number) if fits else None
        return self if plain is None else replace(self, text=plain, binding=_UNARY if plain[0] == "-" else _ATOM)

    def along(self, dims: Dims) -> "Code":
        """The tile with its dimensions in the order of `dims`, and one of length 1 for each that it lacks."""
        if not self.dims or self.dims == dims:
            return self
        order = tuple(self.dims.index(axis) for axis in dims if axis in self.dims)
        code = self
        if order != tuple(range(len(order))):
            text = f"tl.trans({self.text})" if len(order) == 2 else f"tl.permute({self.text}, {order})"
            code = Code(text, self.dtype, dims)
        if len(order) < len(dims):
            code = code.followed_by(f"[{', '.join(':' if axis in self.dims else 'None' for axis in dims)}]", dims=dims)
        return code

    def spread(self, dims: Dims, tiles: Mapping[Axis, int]) -> "Code":
        """The tile at the full size of `dims`."""
        if len(self.dims) == len(dims):
            return self.along(dims)
        shape = tuple_of(tiles[axis] for axis in dims)
        if self.dims:
            return Code(f"tl.broadcast_to({self.along(dims).text}, {shape})", self.dtype, dims)
        return Code(f"tl.full({shape}, {self.bare().text}, {type_name(self.dtype)})", self.dtype, dims)


def constant(value: Any, dtype: torch.dtype) -> Code:
    if dtype.is_floating_point:
        if dtype.itemsize == 1:  # a conversion would saturate
            code = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).view(torch.uint8).item()
            return constant(code, torch.uint8).bits_as(dtype)
        if dtype.itemsize == 2:  # Triton's own bfloat16 constants keep only six decimal places
            return constant(torch.tensor(value, dtype=dtype, device="cpu").item(), torch.float32).to(dtype)
        if dtype == torch.float32 and abs(value) > torch.finfo(dtype).max:
            value = torch.tensor(value, dtype=torch.float64, device="cpu").float().item()
        if value == 0 and math.copysign(1, value) < 0:  # Triton makes every zero positive
            bits = torch.int32 if dtype == torch.float32 else torch.int64
            return constant(torch.iinfo(bits).min, bits).bits_as(dtype)
    text = float_literal(float(value)) if dtype.is_floating_point else str(int(value))
    return Code(f"tl.full((), {text}, {type_name(dtype)})", dtype, number=value)


def _joint_dims(operands: tuple[Code, ...]) -> Dims:
    return max((operand.dims for operand in operands), key=len)


def plain_numbers(*operands: Code) -> tuple[Code, ...]:
    """The operands with their constants bare, wherever something else still tells Triton the type."""
    typed = any(operand.number is None for operand in operands)
    return tuple(operand.bare() for operand in operands) if typed else operands


def infix(left: Code, sign: str, right: Code) -> Code:
    """An operator on two operands of one type, which are scalars or lie `along` the same dimensions."""
    left, right = plain_numbers(left, right)
    binding = _BINDING.get(sign, _COMPARISON)
    text = f"{left.within(max(binding, 1))} {sign} {right.within(binding + 1)}"
    return Code(text, torch.bool if binding == _COMPARISON else left.dtype, _joint_dims((left, right)), binding)


def prefix(sign: str, operand: Code) -> Code:
    return Code(sign + operand.within(_ATOM), operand.dtype, operand.dims, _UNARY)


def call(function: str, *operands: Code) -> Code:
    """A function whose result has the type of its last operand."""
    text = f"{function}({', '.join(operand.text for operand in operands)})"
    return Code(text, operands[-1].dtype, _joint_dims(operands))


def select(condition: Code, yes: Code, no: Code) -> Code:
    branches = (yes.bare(), no.bare()) if yes.dtype == torch.float32 else plain_numbers(yes, no)
    return call("tl.where", condition, *branches)
