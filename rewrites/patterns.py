"""The language in which a rule is stated: patterns, conditions, and the `rule` decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import torch

from nautilus.rewrites.traits import Trait

REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")
Like: TypeAlias = "Pattern | float"


@dataclass(frozen=True)
class Pattern:
    """An operator on patterns. A reduction's operands are its axis, its operand type and its body."""

    op: str
    args: tuple[Pattern, ...] = ()
    name: str = ""
    value: float = 0.0

    @cached_property
    def is_constant(self) -> bool:
        """Whether this is a number that is known when the rule fires."""
        if self.op in ("mul", "div", "neg"):
            return all(arg.is_constant for arg in self.args)
        return isinstance(self, Number) or self.op == "literal"

    def parts(self) -> Iterator[Pattern]:
        """This pattern and all below it, operands first."""
        for arg in self.args:
            yield from arg.parts()
        yield self

    def __add__(self, other: Like) -> Pattern:
        return call("add", self, other)

    def __sub__(self, other: Like) -> Pattern:
        return call("sub", self, other)

    def __mul__(self, other: Like) -> Pattern:
        return call("mul", self, other)

    def __truediv__(self, other: Like) -> Pattern:
        return call("div", self, other)

    def __rtruediv__(self, other: Like) -> Pattern:
        return call("div", other, self)

    def __neg__(self) -> Pattern:
        return call("neg", self)


class Term(Pattern):
    """Any floating term. It may depend on every axis that no condition rules out."""


class Mask(Pattern):
    """Any boolean term."""


class Number(Pattern):
    """A floating constant."""


class Axis(Pattern):
    """The axis of a reduction."""


class Operands(Pattern):
    """The type to which a sum may round its operands, as `Reduce.operands`."""


OPERAND_TYPES = (None, torch.bfloat16, torch.float16)  # the e-graph holds a position in this
UNROUNDED, FLOAT16 = (Pattern("operand_type", value=OPERAND_TYPES.index(dtype)) for dtype in (None, torch.float16))


def call(op: str, *args: Like) -> Pattern:
    return Pattern(op, tuple(a if isinstance(a, Pattern) else Pattern("literal", value=float(a)) for a in args))


def where(mask: Pattern, yes: Like, no: Like) -> Pattern:
    """A select. In the e-graph a constant branch always comes second, so one pattern serves both spellings."""
    return call("where", mask, yes, no)


def total(axis: Axis, body: Pattern, operands: Pattern = UNROUNDED) -> Pattern:
    return call("sum", axis, operands, body)


def over(op: str, axis: Axis, body: Pattern) -> Pattern:
    return call(op, axis, UNROUNDED, body)


def bfloat16_if_both(first: Operands, second: Operands) -> Pattern:
    """The operand type of a sum over new intermediates. Those could overflow float16, so it gives way to float32."""
    return call("bfloat16_if_both", first, second)


@dataclass(frozen=True)
class Condition:
    kind: Literal["free_of", "depends_on", "has", "distinct", "in_range", "if_half", "summed", "normalised"]
    args: tuple[Pattern, ...]
    traits: Trait = field(default=Trait(0))


def free_of(term: Pattern, axis: Axis) -> Condition:
    return Condition("free_of", (term, axis))


def depends_on(term: Pattern, axis: Axis) -> Condition:
    return Condition("depends_on", (term, axis))


def has(term: Pattern, traits: Trait) -> Condition:
    return Condition("has", (term,), traits)


def distinct(first: Pattern, second: Pattern) -> Condition:
    return Condition("distinct", (first, second))


def in_range(constant: Pattern) -> Condition:
    """The constant is a normal, finite float32."""
    return Condition("in_range", (constant,))


def if_half(operands: Operands, term: Pattern, trait: Trait) -> Condition:
    """If the sum rounds its operands to float16, the term has the trait."""
    return Condition("if_half", (operands, term), trait)


def summed(term: Pattern, axis: Axis) -> Condition:
    """The term is a part of a product that is summed over the axis."""
    return Condition("summed", (term, axis))


def normalised(term: Pattern, axis: Axis) -> Condition:
    """The term has a factor that holds a reduction and could leave a sum over the axis."""
    return Condition("normalised", (term, axis))


@dataclass(frozen=True)
class Rewrite:
    """`left` equals `to`.

    `when` makes that true over the reals, and is all that z3 may assume. `floats` keeps the numerics contract.
    `only` keeps the e-graph small.
    """

    left: Pattern
    to: Pattern
    when: tuple[Condition, ...] = ()
    floats: tuple[Condition, ...] = ()
    only: tuple[Condition, ...] = ()

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return self.when + self.floats + self.only

    @property
    def variables(self) -> list[Pattern]:
        return list(dict.fromkeys(part for part in self.left.parts() if part.name))


Purpose: TypeAlias = Literal["local", "normalisers", "contractions"]


@dataclass(frozen=True)
class Rule:
    """One piece of algebra, with a case for each of its mirror images. A variant may do without a whole `purpose`."""

    name: str
    algebra: str
    purpose: Purpose
    cases: tuple[Rewrite, ...]


def rewrite(
    left: Pattern,
    *,
    to: Pattern,
    when: Iterable[Condition] = (),
    floats: Iterable[Condition] = (),
    only: Iterable[Condition] = (),
) -> Rewrite:
    return Rewrite(left, to, tuple(when), tuple(floats), tuple(only))


def rule(purpose: Purpose = "local") -> Callable[[Callable[..., Iterator[Rewrite]]], Rule]:
    """Make a rule of a function that yields its cases. Each parameter is a variable of the annotated kind."""

    def make(statement: Callable[..., Iterator[Rewrite]]) -> Rule:
        parameters = inspect.signature(statement, eval_str=True).parameters
        variables = [parameter.annotation("variable", name=name) for name, parameter in parameters.items()]
        return Rule(statement.__name__, inspect.getdoc(statement) or "", purpose, tuple(statement(*variables)))

    return make


def either_order(first: Pattern, second: Pattern, op: str = "mul") -> tuple[Pattern, Pattern]:
    return call(op, first, second), call(op, second, first)
