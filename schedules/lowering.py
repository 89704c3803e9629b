"""From a symbolic graph and numbers for its tiles to a tile program."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from nautilus.ir import build
from nautilus.ir.build import TRUE, Rewriter, apply, cast, const, where
from nautilus.ir.expr import Axis, Expr, in_order, tensors_read
from nautilus.ir.graph import Fold, Graph, Role, State
from nautilus.ir.ops import REDUCERS, identity
from nautilus.ir.sizes import Bucket, exact_quotient
from nautilus.ir.tile import BLOCK, Across, Assign, Collapse, Enter, Inside, Kernel, Loop, Store, Var, When
from nautilus.schedules.blocks import accumulated
from nautilus.schedules.emitter import Emitter, contracted, tidied
from nautilus.schedules.extremes import Ends, extremes
from nautilus.schedules.family import MEMBER, SPLIT, WALK, Family
from nautilus.schedules.grid import block_starts
from nautilus.schedules.masks import reads_memory

GENERATOR_KNOBS = (
    "warps",
    "stages",
    "tma",
    "early",
    "stream",
    "warm",
    "overlap",
    "turns",
    "relay",
    "hold",
    "halves",
    "lazy",
    "offsets",
    "cluster",
    "run",
    "warpwise",
    "resident",
)


class _Lowering:
    def __init__(self, family: Family, graph: Graph, knobs: Mapping[str, int], bucket: Bucket) -> None:
        self.member = Axis(MEMBER, family.team(knobs)) if family.shared_axes else None
        graph = replace(graph, roles={self.member: Role.POINT, **graph.roles}) if self.member else graph
        self.family, self.graph, self.knobs, self.bucket = family, graph, knobs, bucket
        self.spread = family.shared_axes.intersection(graph.axes(Role.WHOLE))
        self.tiles = {axis: family.tile(axis, knobs) for axis in graph.roles}
        self.tensors = list(dict.fromkeys([*tensors_read(*graph.nodes), *(store.tensor for store in graph.stores)]))
        taken = {BLOCK.name, *(axis.name for axis in self.tiles), *(tensor.name for tensor in self.tensors)}
        self.out = Emitter(self.tiles, taken, lambda var: self._fold(graph.fold_of[var]))
        self.out.changes_here(BLOCK)
        self.out.bind({Inside(axis): TRUE for axis in self.tiles if self._has_no_padding(axis)})
        self.starts: dict[Axis, Expr] = {}
        self.contract = Rewriter(after=self._finished)

    def _has_no_padding(self, axis: Axis) -> bool:
        if self.member and axis in self.spread:
            return bool(axis.size == self.tiles[axis] * self.member.size)
        return exact_quotient(axis.size, self.tiles[axis]) is not None

    def _finished(self, node: Expr) -> Expr:
        return Across(node.op, node) if isinstance(node, Collapse) and node.axis in self.spread else contracted(node)

    def _part_of(self, axis: Axis) -> Axis | None:
        """The axis that numbers the blocks among which a split or a team shares this one."""
        if self.family.split and axis is self.family.split.axis:
            return next(a for a in self.graph.roles if a.name == SPLIT)
        return self.member if axis in self.family.shared_axes else None

    def _own_share(self, axis: Axis, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        part = self._part_of(axis)
        if part is None:
            return start, stop
        # Shares are cut from what the bounds leave, or a window would fall to one member alone.
        whole_round = self.tiles[axis] * part.size
        share = (apply("max", stop - start, 0) + (whole_round - 1)) // whole_round * self.tiles[axis]
        return start + part * share, apply("min", stop, start + (part + 1) * share)

    def value(self, expr: Expr) -> Expr:
        return self.out.value(self.contract(expr))

    def kernel(self, name: str, notes: tuple[str, ...]) -> Kernel:
        walked = self.family.walked if self.knobs.get(WALK, 1) > 1 else None
        runs = {walked: self.knobs[WALK] * self.tiles[walked]} if walked else {}
        blocks, starts = block_starts(self.family, self.graph, self.tiles | runs, self.knobs)
        for axis, start in starts.items():
            if axis is walked:
                continue
            self.starts[axis] = self.out.name(start, f"{axis.name}_start") if self.tiles[axis] > 1 else axis
            self.out.emit(Enter(axis, self.starts[axis] if self.tiles[axis] > 1 else start))
        for axis in self.graph.axes(Role.WHOLE):
            self.out.emit(
                Enter(axis, self.member * self.tiles[axis] if self.member and axis in self.spread else const(0))
            )
        stores = [s for s in self.graph.stores if not any(s in self.graph.riders(f) for f in self.graph.live_folds)]
        sweeps = {axis: self._own_share(axis, const(0), const(axis.size)) for axis in self.graph.axes(Role.SWEEP)}
        for axis, run in runs.items():
            first = self.out.name(starts[axis], f"{axis.name}_first")
            sweeps[axis] = first, apply("min", first + run, const(axis.size))
        for axis, (start, stop) in sweeps.items():
            with self.out.nested() as body:
                self.out.changes_here(axis)
                self._store([store for store in stores if axis in store.offset.free])
            self.out.emit(Loop(axis, start, stop, tuple(body)))
            stores = [store for store in stores if axis not in store.offset.free]
        self._store(stores)
        knobs = {knob: self.knobs[knob] for knob in GENERATOR_KNOBS if knob in self.knobs}
        whole = tidied(self.out.scopes[0].body)
        tensors, backend = tuple(self.tensors), self.family.backend
        return Kernel(name, tensors, self.tiles, blocks, whole, knobs, backend, notes, self.member)

    def _store(self, stores: list[Store]) -> None:
        ready = []
        for store in stores:  # an update in place reads everything before it writes anything
            offset, value, mask = map(self.value, (store.offset, store.value, store.mask))
            own = store.offset.free | {self._part_of(axis) for axis in store.offset.free}
            for axis, start in self.starts.items():
                if axis not in own and not store.scatter:
                    mask &= apply("eq", start, 0)
            ready.append(replace(store, offset=self.out.spread(offset, value.free | mask.free), value=value, mask=mask))
        for store in ready:
            self.out.emit(store)

    def _fold(self, fold: Fold) -> None:
        out = self.out
        around = (axis for state in fold.states for axis in state.var.axes)
        with out.hoisted(max((out.depths.get(axis, 0) for axis in around), default=0)):
            held = {}
            for state in fold.states:
                axes = state.var.axes | ({fold.axis} if state in self.family.lanewise else set())
                held[state] = out.variable(state.var.name.replace(".", "_"), state.var.dtype, axes)
                out.emit(
                    Assign(
                        held[state], const(identity(REDUCERS[state.reducer].combine, state.var.dtype), state.var.dtype)
                    )
                )
            for start, stop, facts in self._stretches(fold):
                with out.nested() as body:
                    out.changes_here(fold.axis)
                    out.bind(facts)
                    self._skippable_step(fold, held, facts)
                out.emit(Loop(fold.axis, start, stop, tuple(body)))
                out.changes_here(*held.values())
            self._finish(fold, held)

    def _finish(self, fold: Fold, held: Mapping[State, Var]) -> None:
        out = self.out
        totals = {
            state: out.name(Collapse(state.reducer, fold.axis, var), "total") if fold.axis in var.axes else var
            for state, var in held.items()
        }
        if fold.axis not in self.family.shared_axes:
            out.bind({state.var: total for state, total in totals.items()})
            return
        out.bind({state.old: total for state, total in totals.items()})
        for state in fold.states:
            out.bind({state.var: self.value(Across(state.reducer, state.carried))})

    def _skippable_step(self, fold: Fold, held: Mapping[State, Var], facts: Mapping[Expr, Expr]) -> None:
        settled = {part: value for part, value in facts.items() if not isinstance(part, Inside)}
        needed = build.replace(self.family.visibility[fold].needed, settled) if self.knobs.get("skip") else TRUE
        test = self.family.tile_test(needed, self.tiles)
        condition, known = (test.wanted, test.facts) if fold in self.family.gapped else (TRUE, {})
        if self.family.tests_lanes and reads_memory(needed) and not reads_memory(condition):
            anywhere = cast(needed & self.out.inside(needed.free), torch.int32)
            for axis in in_order(self.out.span(needed)):
                anywhere = Collapse("max", axis, anywhere)
            condition, known = self.value(anywhere > 0), {}
        if condition is TRUE:
            self._step(fold, held)
            return
        with self.out.nested() as body:
            self.out.changes_here(fold.axis)
            self.out.bind({part: self.value(lanes) for part, lanes in known.items()})
            self._step(fold, held)
        self.out.emit(When(condition, tuple(body)))

    def _step(self, fold: Fold, held: Mapping[State, Var]) -> None:
        out = self.out
        out.changes_here(*held.values())
        out.bind({state.old: var for state, var in held.items()})
        if self.knobs.get("narrow") and fold in self.family.waiting:
            *early, last = self.family.waiting[fold]
            rounded = {s.var: self.value(cast(s.var, torch.bfloat16)) for inner in early for s in inner.states}
            self.value(last.states[0].var)
            out.rebind({var: cast(narrow, var.dtype) for var, narrow in rounded.items()})
        updates = []
        for state, var in held.items():
            step = self.graph.steps[state.var]
            update = accumulated(state.reducer, state.carried, step.args[0] if fold.axis in var.axes else step)
            if self.family.promotes(step):  # Triton would put a plain addition into the product
                update = apply("fma", step, 1, state.carried)
            if state.slack and self.knobs.get("lazy"):
                passed = step > state.old + state.slack if state.reducer == "max" else step < state.old - state.slack
                update = where(passed, step, state.old)
            new = self.value(update)
            out.bind({state.var: new})
            updates.append(Assign(var, new))
        self._store(self.graph.riders(fold))
        for statement in updates:
            out.emit(statement)

    def _stretches(self, fold: Fold) -> list[tuple[Expr, Expr, Mapping[Expr, Expr]]]:
        """Loops that together cover the tiles that can matter. Only the ones at an edge pay for the masks."""
        axis, tile, seen = fold.axis, self.tiles[fold.axis], self.family.visibility[fold]
        name = self._scalar
        start, stop = const(0), const(axis.size)
        if seen.visible.first:
            start = apply("min", apply("max", self._extreme("min", seen.visible.first), 0), stop) // tile * tile
        if seen.visible.last:
            stop = apply("max", apply("min", self._extreme("max", seen.visible.last), stop - 1) + 1, 0)
        start, stop = self._own_share(axis, where(seen.lifted, 0, start), where(seen.lifted, const(axis.size), stop))
        start, stop = name(start, f"{axis.name}_first"), name(stop, f"{axis.name}_stop")
        ragged = self.value(Inside(axis)) is not TRUE
        if not self.knobs.get("peel") or fold not in self.family.peelable or not (ragged or seen.clear.bounded):
            return [(start, stop, {})]
        stretches: list[tuple[Expr, Expr, Mapping[Expr, Expr]]] = []
        clear_start, clear_stop = start, stop
        if seen.clear.first:
            earliest = apply("min", apply("max", self._extreme("max", seen.clear.first), 0), stop)
            clear_start = name(apply("max", start, (earliest + (tile - 1)) // tile * tile), f"{axis.name}_clear")
            stretches.append((start, clear_start, {}))
        if seen.clear.last:
            clear_stop = apply("min", self._extreme("min", seen.clear.last), stop - 1) + 1
        if ragged or seen.clear.last or seen.visible.last:
            clear_stop = name(apply("max", clear_start, clear_stop // tile * tile), f"{axis.name}_edge")
        stretches.append((clear_start, clear_stop, {**seen.facts, Inside(axis): TRUE}))
        return stretches if clear_stop is stop else [*stretches, (clear_stop, stop, {})]

    def _scalar(self, expr: Expr, hint: str) -> Expr:
        value = self.value(expr)
        return self.out.name(value, hint) if value.args else value

    def _extreme(self, op: str, bound: Expr) -> Expr:
        """The least or greatest value of a row's bound over the block's tiles, or something beyond it."""

        def of_leaf(leaf: Expr) -> Ends | None:
            if isinstance(leaf, Axis) and leaf in self.starts:
                return self.starts[leaf], self.starts[leaf] + (self.tiles[leaf] - 1)
            return (self._over_lanes("min", leaf), self._over_lanes("max", leaf)) if leaf.dtype == bound.dtype else None

        ends = extremes(bound, self.out.span, of_leaf)
        assert ends
        return ends[op == "max"]

    def _over_lanes(self, op: str, value: Expr) -> Expr:
        for axis in in_order(self.out.span(value)):
            value = Collapse(op, axis, where(Inside(axis), value, identity(op, value.dtype)))
        return value


def lower(
    family: Family, graph: Graph, knobs: Mapping[str, int], bucket: Bucket, name: str, notes: tuple[str, ...]
) -> Kernel:
    """`graph` is the family's own, or for a split the one that stores partial results."""
    return _Lowering(family, graph, knobs, bucket).kernel(name, notes)
