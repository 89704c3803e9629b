"""The symbolic graph of one kernel: the role of each axis, and operations on tiles whose sizes are still open.

One graph stands for a family of tile programs. Its expressions are those of the tile form, with each loop in a `Fold`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import torch

from nautilus.errors import InternalError
from nautilus.ir.expr import Axis, Expr, Reduce, Series, walk
from nautilus.ir.printer import show_shared
from nautilus.ir.tile import Running, Store, Var


class Role(StrEnum):
    POINT = "point"  # one index for each block
    TILED = "tiled"  # one tile for each block
    WHOLE = "whole"  # all of it in one tile
    SWEEP = "sweep"  # a loop over tiles that stores as it goes
    LOOP = "loop"  # a loop over tiles that reduces


@dataclass(frozen=True)
class State:
    """One component of a monoid: `var = reducer(carried, term over the new elements)`.

    `term` reads the earlier states' `var`, which already cover the new elements. `carried` is the repair: it restates
    a partial result, given by every state's `old`, against those same `var`. A loop carries its last step's result; a
    merge carries each split's. If `lanewise`, the repair also holds for each lane's share of the partial result.
    A maximum or minimum that only serves as a reference need not move until it is passed by more than `slack`.
    """

    var: Var
    reducer: str
    term: Expr
    carried: Expr
    operands: torch.dtype | None = None
    lanewise: bool = True
    slack: float = 0.0

    @property
    def old(self) -> Var:
        return earlier(self.var)


def earlier(var: Var) -> Var:
    return Var(f"{var.name}_old", var.dtype, var.axes)


@dataclass(frozen=True, eq=False)
class Fold:
    """Reductions that share one pass over `axis`. `results` finishes each from the states' final values."""

    axis: Axis
    states: tuple[State, ...]
    results: Mapping[Reduce, Expr]
    repairs: tuple[str, ...] = ()  # each proved repair, for people


@dataclass(frozen=True, eq=False)
class Graph:
    """`roles` is in the order of a tile's dimensions. `steps` gives each state of a fold its update for one tile."""

    roles: Mapping[Axis, Role]
    folds: tuple[Fold, ...]
    steps: Mapping[Var, Expr]
    stores: tuple[Store, ...]

    def axes(self, *roles: Role) -> list[Axis]:
        return [axis for axis, role in self.roles.items() if role in roles]

    def riders(self, fold: Fold) -> list[Store]:
        """The stores that happen in a fold's loop."""
        return [store for store in self.stores if fold.axis in store.offset.free]

    @cached_property
    def fold_of(self) -> dict[Expr, Fold]:
        return {state.var: fold for fold in self.folds for state in fold.states}

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every node that the stores need, through folds too."""
        roots = [part for store in self.stores for part in (store.offset, store.value, store.mask)]
        found: dict[Expr, None] = {}
        while roots:
            fresh = [node for node in walk(*roots) if node not in found]
            found |= dict.fromkeys(fresh)
            folds = dict.fromkeys(self.fold_of[node] for node in fresh if node in self.fold_of)
            roots = [part for fold in folds for s in fold.states for part in (s.var, self.steps[s.var], s.carried)]
        return list(found)

    @cached_property
    def scans(self) -> list[Running]:
        return [node for node in self.nodes if isinstance(node, Running)]

    def is_in_order(self, fold: Fold) -> bool:
        """Whether a fold's loop must take every tile, one after another."""
        return any(scan.axis is fold.axis for scan in self.scans) or not fold.results

    @cached_property
    def live_folds(self) -> list[Fold]:
        return list(dict.fromkeys(self.fold_of[node] for node in self.nodes if node in self.fold_of))


def check(graph: Graph) -> None:
    """Raise unless every axis has a role, every reduction is scheduled, and no store overwrites itself in a loop."""
    for node in graph.nodes:
        if isinstance(node, Reduce | Series) or not node.free <= graph.roles.keys():
            raise InternalError(f"{node} is not scheduled")
    for store in graph.stores:
        if any(graph.roles[axis] == Role.LOOP for axis in store.value.free - store.offset.free):
            raise InternalError(f"{store.tensor.name} depends on the axis of a reduction")


def show_graph(graph: Graph) -> list[str]:
    roles = ", ".join(f"{axis.name}<{axis.size} {role}" for axis, role in graph.roles.items())
    updates = [
        (f"for {fold.axis.name}: {state.var.name} = {state.reducer} of {state.carried} and", graph.steps[state.var])
        for fold in graph.live_folds
        for state in fold.states
    ]
    return [roles, *show_shared([*updates, *((f"{s.tensor.name}[@{s.offset}]", s.value) for s in graph.stores)])]
