"""The search space that the scheduler hands to the tuner: for each region, plans; for each of their stages, choices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nautilus.ir.algebra import Call, Program, View
from nautilus.ir.expr import Expr
from nautilus.ir.target import Target
from nautilus.ir.tile import FloatProducts, TileProgram


@dataclass(frozen=True)
class Setting:
    """All that a search depends on, other than the program. Only `auto` may choose a library call."""

    target: Target
    backend: Literal["auto", "triton", "cuda"] = "auto"
    products: FloatProducts = "ieee"  # the least exact float32 product that PyTorch's matmul precision allows
    parts: bool = True  # whether an `ieee` product may be put together from narrower ones on the tensor cores


@dataclass(frozen=True)
class Variant:
    """Terms equal, one by one, to the bodies of a region's steps, and the names of the rules that made them."""

    name: str
    terms: tuple[Expr, ...]
    rules: tuple[str, ...] = ()


def shapes_blocks(knob: str) -> bool:
    """Whether a knob says what work a block and its warps get, as a tile does. The others say how they go about it."""
    return knob[1:].isdigit() or knob in ("warps", "split", "walk", "relay")


@dataclass(frozen=True)
class Choice:
    """One member of a family of programs. `family` and `knobs` name it for good, so they can be stored."""

    family: str
    knobs: Mapping[str, int]
    estimate_us: float


@dataclass(frozen=True, eq=False)
class Stage:
    """Tensors that are computed together, and the ways to do it.

    `program` says what is computed, and is the reference. `lower` gives a tile program of the same signature:
    one kernel, with any that checks its indices or merges its parts, or a library call. Stages of equal `key` have the
    same choices and speed. `choices` holds every member that the cost model thinks can run, the fastest first.
    """

    key: str
    program: Program
    choices: Sequence[Choice]
    lower: Callable[[Choice], TileProgram]
    floor_us: float


@dataclass(frozen=True, eq=False)
class Plan:
    """One variant of a region's algebra, cut into stages that run in order. `name` names it for good."""

    name: str
    stages: tuple[Stage, ...]
    rewrites: tuple[str, ...]  # the rules and repairs that it uses

    @property
    def estimate_us(self) -> float:
        return sum(stage.choices[0].estimate_us for stage in self.stages)


@dataclass(frozen=True, eq=False)
class Space:
    """The plans for one region that survived pruning, the fastest by the cost model first.

    Running any plan's stages on the inputs of `program` gives its outputs. Regions of equal `key` differ only in names.
    """

    key: str
    program: Program
    plans: tuple[Plan, ...]
    pruned: tuple[str, ...]  # what was dropped and why, and any bound that the search reached


@dataclass(frozen=True, eq=False)
class Site:
    """One place where a region occurs. `program` is `space.program` under this place's names."""

    program: Program
    space: Space


Piece: TypeAlias = Site | View | Call


@dataclass(frozen=True)
class Decision:
    """A plan with one choice for each stage. `measured_us` is None if nothing was timed."""

    plan: Plan
    choices: tuple[Choice, ...]
    measured_us: float | None = None
