"""The search within one stage: axis roles by branch and bound, then numbers for each family that survives."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product

import torch

from nautilus.errors import Unsupported
from nautilus.ir.algebra import Definition, Program
from nautilus.ir.expr import Axis, Series, walk
from nautilus.ir.graph import Fold, Graph, Role, check
from nautilus.ir.printer import show_step
from nautilus.ir.sizes import Bucket, Size
from nautilus.ir.space import Choice, Setting, Stage
from nautilus.ir.tile import Allocate, FloatProducts, HostStep, Kernel, Launch, TileProgram
from nautilus.schedules import cost
from nautilus.schedules.blocks import WIDEST_OPERAND, Layout, build_graph
from nautilus.schedules.bounds import layout_floor_us, may_skip, memory_floor_us
from nautilus.schedules.branches import drops_products
from nautilus.schedules.checks import checked_apart
from nautilus.schedules.family import SPLIT, Family
from nautilus.schedules.library import LIBRARY, library_choice, library_steps
from nautilus.schedules.lowering import lower
from nautilus.schedules.masks import reads_memory
from nautilus.schedules.nest import Nest, is_unrolled, nest_of
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import region_key
from nautilus.schedules.riding import DEALT, Riding, RidingModel, dealt
from nautilus.schedules.specialised import Specialised
from nautilus.schedules.specialised_cost import SpecialisedModel
from nautilus.schedules.split import merging_nest, partial_graph, splittable
from nautilus.schedules.twins import Twin, agree, bodies, twins
from nautilus.schedules.warpwise import Warpwise, WarpwiseModel

SHORTEST_LOOP, LONGEST_WHOLE, LONGEST_WHOLE_PRODUCT = 64, 2**19, 1024
MOST_FAMILIES, MOST_SIZES_VARIED = 60, 3
SPARE, SEVERAL_WARPS = 100.0, 1.1
LEAST_VISIBLE = 0.1  # the share of a loop that masks are taken to leave, until its bounds are known
_MODELS: dict[type, Callable[..., cost.Model]] = {
    Family: cost.Model,
    Riding: RidingModel,
    Specialised: SpecialisedModel,
    Warpwise: WarpwiseModel,
}
SLACK = 1.5  # how much slower than the best the model may think a family is before it is dropped


class NestSearch:
    """The families of a nest. `slack` is infinite for an exhaustive search."""

    def __init__(self, nest: Nest, bucket: Bucket, setting: Setting, may_split: bool, slack: float = SLACK) -> None:
        self.nest, self.bucket, self.setting, self.may_split, self.slack = nest, bucket, setting, may_split, slack
        self.families: dict[str, Family] = {}
        self.pruned: list[str] = []
        self.twins: list[Twin] = []
        self.obstacle: str | None = None  # why the CUDA generator cannot serve a family
        self._merges: dict[object, NestSearch] = {}
        self.least_share = LEAST_VISIBLE if may_skip(nest) else 1.0

    def floor_us(self, tiled: tuple[Axis, ...], share: float) -> float:
        return layout_floor_us(self.nest, tiled, self.bucket, self.setting, share)

    @cached_property
    def tilings(self) -> list[tuple[float, tuple[Axis, ...]]]:
        """Each choice of axes to spread over tiles, with its lower bound, the most promising first."""
        axes = self.nest.axes
        chosen = [c for count in (2, 1) for c in combinations(axes[::-1], count)] + [()] * bool(
            self.nest.reductions or not axes
        )
        bounded = [
            (self.floor_us(tiled, self.least_share), tiled[::-1]) for tiled in chosen if self.nest.ordered <= set(tiled)
        ]
        return sorted(bounded, key=lambda pair: pair[0])

    @cached_property
    def choices(self) -> list[Choice]:
        found: list[Choice] = []
        best, built = math.inf, 0
        for floor, tiled in self.tilings:
            names = ", ".join(axis.name for axis in tiled) or "no axis"
            if self.slack < math.inf and (floor > best or (found and built >= MOST_FAMILIES)):
                why = f"needs {floor:.3g} µs at least" if floor > best else "is past the bound on families"
                self.pruned.append(f"tiling {names} {why}")
                continue
            for family in self._families(tiled):
                built += 1
                model = _MODELS[type(family)]
                members = cost.choices(family, self.setting.target, model) if family.name not in self.families else []
                if members and family.split:
                    rivals = (c.estimate_us for c in found if self.families[c.family].backend == family.backend)
                    if members[0].estimate_us + cost.EARLY_LAUNCH_US > self.slack * min(rivals, default=math.inf):
                        continue  # which saves the search for its merge
                    merge_us = self._merge_us(family.split)
                    members = [replace(c, estimate_us=c.estimate_us + merge_us) for c in members if merge_us < math.inf]
                if members:
                    self.families[family.name] = family
                    found += members
                    best = min(best, members[0].estimate_us)
                elif family.name not in self.families:
                    self.pruned.append(f"family [{family.name}] does not fit in registers or shared memory")
        own = [choice for choice in found if self.families[choice.family].backend == "cuda"]
        kept = self._contenders(own if own and self.setting.backend == "cuda" else found)
        # Triton's best stays at the end, for when the CUDA generator turns down every one of its own.
        plain = (choice for choice in found if self.families[choice.family].backend == "triton")
        spare = min(plain, key=lambda choice: choice.estimate_us, default=None)
        return [*kept, replace(spare, estimate_us=spare.estimate_us * SPARE)] if spare and spare not in kept else kept

    def _contenders(self, found: list[Choice]) -> list[Choice]:
        best = min((choice.estimate_us for choice in found), default=0.0)
        leaders: dict[str, float] = {}
        for choice in found:
            leaders.setdefault(choice.family, choice.estimate_us)
        kept = (
            c
            for c in found
            if leaders[c.family] <= self.slack * best and c.estimate_us <= max(cost.SLOWEST_KEPT, self.slack) * best
        )
        return sorted(kept, key=lambda choice: choice.estimate_us)

    def _families(self, tiled: tuple[Axis, ...]) -> Iterator[Family]:
        for layout in self._layouts(tiled):
            for family in self._unsplit(layout):
                check(family.graph)
                if not family.carries_scans or not all(agree(twin, family.graph) for twin in self.twins):
                    continue
                yield family
                may_split = self.may_split and not self.twins and not isinstance(family, Warpwise)
                if may_split and (fold := splittable(family)):
                    graph = partial_graph(family.graph, fold, 1)
                    yield replace(family, graph=graph, split=fold)

    def _unsplit(self, layout: Layout) -> Iterator[Family]:
        target = self.setting.target
        products: FloatProducts = self.setting.products
        if products == "ieee" and self.setting.parts:
            products = "tf32x3"

        fp8 = target.multiplies_fp8 and all(store.tensor.dtype == torch.bfloat16 for store in self.nest.stores)

        def graph(layout: Layout) -> Graph:
            return build_graph(self.nest, replace(layout, fp8=fp8), self.bucket, products)

        family = (Riding if layout.riding else Family)(self.nest, graph(layout), self.bucket)
        if layout.riding:
            yield from [family] * (not family.dots and len(family.graph.live_folds) == 1)
            return
        yield family
        if family.dots and self.bucket.typical(next(iter(layout.roles), family.dots[0].axis).size) < target.matrix_rows:
            yield replace(family, graph=graph(replace(layout, swapped=True)))
        plain = any(dot.products == "ieee" and dot.args[0].dtype == torch.float32 for dot in family.dots)
        if self.setting.backend != "triton" and not plain:  # the CUDA generator's dots are all on the tensor cores
            parts = self.nest, family.graph, self.bucket
            raw = replace(layout, truncating=True)
            is_parted = any(dot.products == "leading" for dot in family.dots)
            for own in (raw, replace(raw, swapped=True))[: 1 + is_parted]:  # only a left operand can be computed
                if not Specialised(self.nest, graph(own) if is_parted else family.graph, self.bucket).obstacle(target):
                    yield Specialised(self.nest, graph(replace(own, lagging=True)), self.bucket)
                    break
            alone, teamed = Warpwise(*parts), Warpwise(*parts, teamed=True)
            yield from (own for own in (alone, teamed) if own.obstacle(target) is None)
            self.obstacle = self.obstacle or alone.obstacle(target)

    def _merge(self, fold: Fold, parts: int) -> "NestSearch":
        key = tuple(fold.results), len(fold.states), fold.axis in self.nest.axes, parts
        if key not in self._merges:
            nest = merging_nest(self.nest, fold, parts)
            self._merges[key] = NestSearch(nest, self.bucket, self.setting, may_split=False)
        return self._merges[key]

    def _merge_us(self, fold: Fold) -> float:
        """A merge is little more than a launch, unless other reductions or many elements are left to it."""
        inside, spanned = set(walk(*fold.results)), frozenset().union(*(result.free for result in fold.results))
        if inside.issuperset(self.nest.reductions) and spanned.issuperset(set(self.nest.axes) - {fold.axis}):
            return cost.LAUNCH_US + 2 * cost.MEMORY_LATENCY_US
        return min((choice.estimate_us for choice in self._merge(fold, 2).choices), default=math.inf)

    def _layouts(self, tiled: tuple[Axis, ...]) -> Iterator[Layout]:
        reductions = self.nest.reductions
        rows_first = sorted(tiled, key=lambda axis: -sum(axis in node.free for node in reductions))
        points = {axis: Role.POINT for axis in self.nest.axes if axis not in tiled}
        if len(tiled) == len(self.nest.axes) == 2 and self._is_crossed(*tiled):
            yield Layout({tiled[0]: Role.LOOP, tiled[1]: Role.WHOLE}, frozenset())
        for looped in self._loop_choices():
            for roles in product(*(self._roles(axis, looped) for axis in rows_first)):
                if roles.count(Role.SWEEP) <= 1:
                    yield Layout(dict(zip(rows_first, roles, strict=True)) | points, looped)

    def _is_crossed(self, rows: Axis, columns: Axis) -> bool:
        """Whether some stores reduce along the rows, and the others need none of those reductions."""
        by_rows = [store for store in self.nest.stores if rows in store.offset.free]
        across = {node for node in self.nest.reductions if node.axis.size == rows.size and node.free <= {columns}}
        needed = walk(*(store.value for store in by_rows))
        fits = self.bucket.largest(columns.size) <= LONGEST_WHOLE and not any(s.scatter for s in self.nest.stores)
        return bool(by_rows and across and fits) and across.isdisjoint(needed)

    def _loop_choices(self) -> Iterator[frozenset[Size]]:
        options: list[list[Size | None]] = []
        sorts = [node for node in self.nest.nodes if isinstance(node, Series)]
        for size in dict.fromkeys(node.axis.size for nodes in (self.nest.reductions, sorts) for node in nodes):
            length = self.bucket.largest(size)
            alike = [node for node in self.nest.reductions if node.axis.size == size]
            longest = LONGEST_WHOLE_PRODUCT if any(map(is_contraction, alike)) else LONGEST_WHOLE
            inner = length <= WIDEST_OPERAND // 2 and any(not node.free <= set(self.nest.axes) for node in alike)
            may_loop, may_hold = length > SHORTEST_LOOP and not inner, length <= longest
            choices: list[Size | None] = [size] * may_loop + [None] * may_hold
            options.append(choices[: 1 if sum(len(o) > 1 for o in options) >= MOST_SIZES_VARIED else 2])
        return (frozenset(size for size in chosen if size is not None) for chosen in product(*options))

    def _roles(self, axis: Axis, looped: frozenset[Size]) -> list[Role]:
        shared = [node for node in self.nest.reductions if axis not in node.free]
        outer = [node for node in shared if node.free <= set(self.nest.axes)]
        length = self.bucket.largest(axis.size)
        if axis in self.nest.ordered:
            ranks = any(isinstance(node, Series) for node in self.nest.nodes)
            return [Role.WHOLE] * (length <= LONGEST_WHOLE) + [Role.SWEEP] * (length > SHORTEST_LOOP and not ranks)
        if any(node.axis.size == axis.size and axis.size not in looped for node in shared):
            return [Role.WHOLE] + [Role.TILED] * (length > WIDEST_OPERAND // 2)
        return [Role.TILED] + [Role.SWEEP] * (bool(outer) and length > WIDEST_OPERAND)

    def kernels(self, choice: Choice, name: str, notes: tuple[str, ...]) -> list[Kernel]:
        family = self.families[choice.family]
        notes = (*notes, f"schedule: {family.name}; " + ", ".join(f"{k}={v}" for k, v in choice.knobs.items()))
        if family.split is None:
            return [lower(family, family.graph, choice.knobs, self.bucket, name, notes)]
        parts = choice.knobs[SPLIT]
        first = lower(
            family, partial_graph(family.graph, family.split, parts), choice.knobs, self.bucket, f"{name}_parts", notes
        )
        first = dealt(first, family.split.axis) if choice.knobs.get(DEALT) else first
        merge = self._merge(family.split, parts)
        # Only Triton is sure to serve, so its kernels depend on no other generator's.
        own = [c for c in merge.choices if merge.families[c.family].backend in (family.backend, "triton")]
        chosen = min(own, key=lambda c: _merge_rank(c, after_products=bool(family.dots)))
        return [first, *merge.kernels(chosen, f"{name}_merge", (f"merges the {parts} parts",))]


def _merge_rank(choice: Choice, after_products: bool) -> tuple[bool, float]:
    """A merge is not tuned. Its inputs are in the cache, and after Triton's products several warps have been slow."""
    crowded = after_products and choice.family.startswith("triton") and choice.knobs["warps"] > 1
    return bool(choice.knobs.get("warm")), choice.estimate_us * (SEVERAL_WARPS if crowded else 1)


class StageSearch:
    """Bounds a stage cheaply, and searches it only when asked."""

    def __init__(self, program: Program, setting: Setting, slack: float = SLACK) -> None:
        self.program, self.setting = program, setting
        nest = nest_of(program)
        self.search = NestSearch(nest, program.bucket, setting, may_split=True, slack=slack)
        if written := twins(bodies(program)):  # only these can be stored instead, by a cut
            unrolled = [twin for twin in written if is_unrolled(twin.axis.size)]
            self.search.twins = [*twins(store.value for store in nest.stores), *unrolled]
        self.empty = any(axis.size == 0 for axis in nest.axes)
        self.library = library_steps(nest) if setting.backend == "auto" and not self.empty else None

    def _memory_us(self, share: float) -> float:
        return memory_floor_us(self.program, self.search.nest, self.setting, share)

    def _floor_us(self, share: float) -> float:
        """Where masks leave `share` of the loops."""
        on_chip = self.search.floor_us(self.search.tilings[0][1], share)
        return max(cost.EARLY_LAUNCH_US + self._memory_us(share), on_chip)

    @cached_property
    def floor_us(self) -> float:
        return 0.0 if self.empty else self._floor_us(self.search.least_share)

    @cached_property
    def stage(self) -> Stage:
        choices = [Choice("empty", {}, 0.0)] if self.empty else list(self.search.choices)
        if self.library:
            choices.append(library_choice(self.search.nest, self.program.bucket, self._memory_us(1.0), self.setting))
        if not choices:
            raise Unsupported(f"no schedule of {self.program.name} fits on {self.setting.target.name}")
        if self.search.obstacle and all(family.backend != "cuda" for family in self.search.families.values()):
            self.search.pruned.append(
                f"the CUDA generator leaves {self.program.name} to Triton: {self.search.obstacle}"
            )
        choices.sort(key=lambda choice: choice.estimate_us)
        floor = self._known_floor_us(choices[0])
        if floor > choices[0].estimate_us:  # a split does once what the bound has each block do again
            floor = min(cost.EARLY_LAUNCH_US + self._memory_us(self.search.least_share), choices[0].estimate_us)
        return Stage(region_key(self.program), self.program, choices, self._lower, floor)

    def _known_floor_us(self, best: Choice) -> float:
        """The floor, now that the loops have their bounds."""
        family = self.search.families.get(best.family)
        if family is None or family.gapped or any(reads_memory(s.needed) for s in family.visibility.values()):
            return self.floor_us
        if any(drops_products(family.graph, fold, seen.facts) for fold, seen in family.visibility.items()):
            return self.floor_us
        return self._floor_us(min(map(family.visible_share, family.graph.live_folds), default=1.0))

    @property
    def repairs(self) -> list[str]:
        family = self.search.families.get(self.stage.choices[0].family)
        return [f"repair: {line}" for fold in (family.graph.live_folds if family else ()) for line in fold.repairs]

    def _lower(self, choice: Choice) -> TileProgram:
        program = self.program
        steps: list[HostStep] = [Allocate(step.tensor) for step in program.steps if isinstance(step, Definition)]
        if choice.family == LIBRARY:
            steps += self.library or []
        elif not self.empty:
            notes = tuple(line for step in program.steps for line in show_step(step))
            known = {*program.inputs, *program.outputs}
            first, *rest = self.search.kernels(choice, program.name, notes)
            apart = isinstance(self.search.families[choice.family], Specialised)
            for kernel in (*(checked_apart(first) if apart else [first]), *rest):
                steps += [Allocate(tensor) for tensor in kernel.tensors if tensor not in known]
                steps.append(Launch(kernel, kernel.tensors))
                known.update(kernel.tensors)
        return TileProgram(program.name, program.inputs, tuple(steps), program.outputs, program.bucket)
