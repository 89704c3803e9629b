"""The gate that a candidate passes before it can win: its results against the algebra's, on fresh and hard inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from nautilus.errors import Unsupported
from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import TRUE, address
from nautilus.ir.evaluate import Memory
from nautilus.ir.expr import Expr, Map, Reduce, Tensor, is_map, tensors_read, walk
from nautilus.ir.ops import REDUCERS
from nautilus.ir.sizes import product
from nautilus.ir.tile import FloatProducts
from nautilus.tuning.reference import MOST_ELEMENTS, Exact, Rough, sample
from nautilus.tuning.tensors import Draws, Kind, Poisoned, holds_poison

SLACK_FACTOR = 2.5  # how much further than the rough evaluations a row may lie from the exact one
FLIPPED_SHARE = 0.02  # of rows, where rounding may decide a comparison in a way that neither rough evaluation did
# One draw may move two rivals alike, such as the top scores of a softmax, and miss that their row is ill-conditioned.
DRAWS_TO_REFUSE = 6
REPEATS = {"cuda": 12, "cpu": 1}
_JUMPS = ("eq", "ne", "lt", "le", "floor", "ceil", "trunc", "round", "floordiv", "truncdiv", "mod", "fmod", "bitcast")


@dataclass(frozen=True)
class Expected:
    """Values as they should be, as far as rounding can move them, and the error that is always allowed."""

    exact: torch.Tensor
    rough: Sequence[torch.Tensor]
    floor: float
    jumps: bool  # whether a tiny change of an input can move a value far

    def complaint(self, got: torch.Tensor) -> str | None:
        if got.numel() == 0:
            return None
        wrong, unsettled = self._wrong_rows(got) if got.is_floating_point() else self._wrong_integers(got)
        count, allowed = int(wrong.sum()), FLIPPED_SHARE * wrong.numel() + int(unsettled) / 2 if self.jumps else 0
        return f"{count} of {wrong.numel()} sampled rows are wrong" if count > allowed else None

    def _wrong_integers(self, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        settled = torch.stack([rough == self.exact for rough in self.rough]).all(0)
        return settled & (got != self.exact), (~settled).sum()

    def _wrong_rows(self, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        limits, width = torch.finfo(got.dtype), got.shape[-1] if got.ndim > 1 else 1
        known = torch.stack([values.double().reshape(-1, width) for values in (self.exact, *self.rough)])
        ours, exact = got.double().reshape(-1, width), known[0]
        # Where a reference overflows or is NaN, the contract leaves the result open, unless all agree on an infinity.
        finite = (known.abs() < 0.9 * limits.max).all(0)
        missed_infinity = (exact.isinf() & (known == exact).all(0) & ours.isfinite()).any(-1)

        def norms(values: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = torch.linalg.vector_norm(torch.where(finite, values, 0), dim=-1)
            return result

        slack, size = norms(known[1:] - exact).amax(0), norms(exact)
        typical = size.median() + limits.smallest_normal * width**0.5
        limit = SLACK_FACTOR * (slack + slack.median()) + self.floor * (size + typical)
        return missed_infinity | ~(norms(ours - exact) <= limit), (slack > 0.1 * (size + typical)).sum()


# Of a step: where its sample lies in its tensor, which of those points it writes, and their values.
Reference: TypeAlias = tuple[tuple[torch.Tensor, ...], torch.Tensor, Expected]


class Gate:
    """Checks functions with the signature of `program`, a region or a stage, on arguments like `args`.

    Making one raises Unsupported if there is no reference to be had.
    """

    def __init__(self, program: Program, args: Sequence[Any], products: FloatProducts, device: torch.device) -> None:
        self._program, self._device = program, device
        self._steps = [step for step in program.steps if isinstance(step, Definition | Update)]
        nodes = list(walk(*(part for step in self._steps for part in _parts(step))))
        self._draws = Draws(args, _redrawable(program, nodes))
        self._unit, self._jumps = _unit(self._steps, nodes, products), any(map(_jumps, nodes))
        memory = Memory(program.inputs, args, device)
        self._doubted: set[Kind] = set()
        self._samples = [sample(_parts(step), step.axes, memory) for step in self._steps]
        try:
            for step in self._steps:
                _need_distinct_targets(step, memory)
            self._expected = {kind: list(self._references(kind, 1)) for kind in self._draws}
        except IndexError as error:
            raise Unsupported(str(error)) from error

    def _references(self, kind: Kind, draws: int) -> Iterator[Reference]:
        memory = Memory(self._program.inputs, self._draws[kind], self._device)
        for step, at in zip(self._steps, self._samples, strict=True):
            evaluators = Exact(memory), *(Rough(memory, self._unit, sign, n) for n in range(draws) for sign in (1, -1))
            exact, *rough = (evaluator.over(step.body, at) for evaluator in evaluators)
            index, mask = (step.index, step.mask) if isinstance(step, Update) else (step.axes, TRUE)
            written = evaluators[0].over(mask, at)
            places = tuple(torch.where(written, evaluators[0].over(part, at), 0) for part in index)
            blanked = [torch.where(written, v, torch.zeros_like(v)) for v in (exact, *rough)]
            rounded = [values.to(step.tensor.dtype) for values in blanked[1:]]
            floor = max(self._unit, 1e-9 if step.tensor.dtype == torch.float64 else 2e-5)
            yield places, written, Expected(blanked[0], rounded, floor, self._jumps)

    def complaint(self, function: Callable[..., Any]) -> str | None:
        """What is wrong with the function's results, or None."""
        for kind in self._draws:
            args = self._draws[kind]
            with Poisoned():
                outputs = function(*args)
            values = dict(zip((*self._program.inputs, *self._program.outputs), (*args, *outputs), strict=True))
            results = [values[step.tensor] for step in self._steps]
            for step, result in zip(self._steps, results, strict=True):
                if isinstance(step, Definition) and holds_poison(result):
                    return f"part of {step.tensor.name} is never written"
            found = self._difference(kind, results)
            if found and kind not in self._doubted:
                self._expected[kind] = list(self._references(kind, DRAWS_TO_REFUSE))
                self._doubted.add(kind)
                found = self._difference(kind, results)
            if found:
                return found
        return None

    def _difference(self, kind: Kind, results: Sequence[torch.Tensor]) -> str | None:
        for step, result, (places, written, expected) in zip(self._steps, results, self._expected[kind], strict=True):
            got = result[places].expand(written.shape) if result.numel() else result
            if got.numel() and (found := expected.complaint(torch.where(written, got, torch.zeros_like(got)))):
                return f"{step.tensor.name} on {kind} inputs: {found}"
        return None

    def unsteadiness(self, function: Callable[..., Any]) -> str | None:
        """A complaint if calls one after another give different bits, as a race in a kernel makes them now and then."""
        if any(isinstance(step, Update) for step in self._steps):
            return None
        args = self._draws["fresh"]
        first = [_bits(output) for output in function(*args)]
        repeats = (zip(first, function(*args), strict=True) for _ in range(REPEATS[self._device.type]))
        changes = [(bits != _bits(output)).any() for pairs in repeats for bits, output in pairs]
        return "its results change from call to call" if any(changes) else None


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _parts(step: Definition | Update) -> list[Expr]:
    return [step.body, step.mask, *step.index] if isinstance(step, Update) else [step.body]


def _redrawable(program: Program, nodes: Sequence[Expr]) -> list[int]:
    """The floating inputs, but for those that a checked index comes from: out of range, it kills the CUDA context."""
    indexing = tensors_read(*(node for node in nodes if is_map(node, "checked")))
    return [
        place
        for place, value in enumerate(program.inputs)
        if isinstance(value, Tensor) and value.dtype.is_floating_point and not value.on_host and value not in indexing
    ]


def _unit(steps: Sequence[Definition | Update], nodes: Sequence[Expr], products: FloatProducts) -> float:
    """The relative rounding of the narrowest type in which eager holds anything that it computes here."""
    types = {step.tensor.dtype for step in steps} | {node.dtype for node in nodes if isinstance(node, Map)}
    types |= {node.operands for node in nodes if isinstance(node, Reduce) and node.operands}
    if products == "tf32" and torch.float32 in types and any(isinstance(node, Reduce) for node in nodes):
        return max(2.0**-10, _unit(steps, nodes, "ieee"))
    eps = (torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point)
    return max((each / 2 if each > 1e-4 else each * 8 for each in eps), default=0.0)


def _jumps(node: Expr) -> bool:
    if not node.args or not node.args[0].dtype.is_floating_point:
        return False
    if isinstance(node, Reduce):
        return REDUCERS[node.op].position
    narrows = is_map(node, "cast") and (not node.dtype.is_floating_point or node.dtype.itemsize < 4)
    return narrows or is_map(node, *_JUMPS)


def _need_distinct_targets(step: Definition | Update, memory: Memory) -> None:
    """A scatter that writes an element twice has no one right result."""
    if isinstance(step, Definition) or set(step.axes) <= set(step.index):
        return
    if memory.size(product(axis.size for axis in step.axes)) > MOST_ELEMENTS:
        raise Unsupported("it scatters too many elements to check")
    evaluator = Exact(memory)
    offsets, written = (
        evaluator.over(e, evaluator.whole(step.axes)) for e in (address(step.tensor, step.index)[0], step.mask)
    )
    if len(offsets[written].unique()) < int(written.sum()):
        raise Unsupported("it writes some elements twice")
