"""What is known of a term's value: its range, and the traits that the conditions of rules ask for."""

import math
from collections.abc import Callable
from enum import IntFlag, auto

import torch

from nautilus.ir import affine
from nautilus.ir.build import substitute
from nautilus.ir.expr import Const, Expr, Fetch, Load, Map, Reduce, is_map, walk
from nautilus.ir.sizes import Bucket, at_most

Range = tuple[float, float]  # of the values that are not NaN
ANYTHING: Range = (-math.inf, math.inf)
MODERATE = 2.0**40  # three such factors still fit float32
HALF_MAX = torch.finfo(torch.float16).max


class Trait(IntFlag):
    """A fact about a value. What holds of one member of an e-class holds of all."""

    DOUBLE = auto()  # float64
    SINGLE = auto()  # float32
    POSITIVE = auto()  # between 1/MODERATE and MODERATE
    NONNEGATIVE = auto()
    UNIT = auto()  # at most 1 in magnitude
    FITS_HALF = auto()  # rounding it to float16 cannot overflow
    SIDES_FIT_HALF = auto()  # nor can rounding the two sides of its product
    TAME = auto()  # not huge or tiny by design, as a largest magnitude or a bare exponential is
    CAPPED = auto()  # not +inf by design
    FLOORED = auto()  # not -inf by design
    REDUCED = auto()  # holds a reduction
    DIRECT = auto()  # holds none
    INDEXED = auto()  # reads no memory


class Analysis:
    """The range and the traits of each node of `terms`."""

    def __init__(self, terms: tuple[Expr, ...], bucket: Bucket) -> None:
        self._bucket = bucket
        self._ranges: dict[Expr, Range] = {}
        self._traits: dict[Expr, Trait] = {}
        self._ordinary: set[Expr] = set()
        nodes = list(walk(*terms))
        # Eager holds these in float16 already.
        self._held_in_half = {
            side
            for node in nodes
            if isinstance(node, Reduce) and node.operands == torch.float16 and is_map(node.body, "mul")
            for side in node.body.args
        }
        for node in nodes:
            self.traits(node)

    def range(self, expr: Expr) -> Range:
        if expr not in self._ranges:
            low, high = self._range(expr)
            self._ranges[expr] = (-math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high)
        return self._ranges[expr]

    def traits(self, expr: Expr) -> Trait:
        if expr not in self._traits:
            self._traits[expr] = self._derive(expr, [self.traits(arg) for arg in expr.args])
        return self._traits[expr]

    def _derive(self, expr: Expr, args: list[Trait]) -> Trait:
        low, high = self.range(expr)
        magnitude = max(-low, high)
        reduced = isinstance(expr, Reduce) or any(Trait.REDUCED in arg for arg in args)
        fits = magnitude <= HALF_MAX or self._fits_half(expr, args)
        ordinary = self._is_ordinary(expr, magnitude)
        holds = {
            Trait.DOUBLE: expr.dtype == torch.float64,
            Trait.SINGLE: expr.dtype == torch.float32,
            Trait.POSITIVE: low >= 1 / MODERATE and high <= MODERATE,
            Trait.NONNEGATIVE: low >= 0,
            Trait.UNIT: magnitude <= 1,
            Trait.FITS_HALF: fits,
            Trait.SIDES_FIT_HALF: fits,
            Trait.TAME: self._is_tame(expr, magnitude, args),
            Trait.CAPPED: ordinary or high < math.inf or self._is_masked(expr, args),
            # A bare load may be the stored maximum of a fully hidden row.
            Trait.FLOORED: (ordinary and not isinstance(_uncast(expr), Load | Fetch)) or low > -math.inf,
            Trait.REDUCED: reduced,
            Trait.DIRECT: not reduced,
            Trait.INDEXED: not isinstance(expr, Load | Fetch) and all(Trait.INDEXED in arg for arg in args),
        }
        return Trait(sum(trait for trait, true in holds.items() if true))

    def _fits_half(self, expr: Expr, args: list[Trait]) -> bool:
        if expr.dtype == torch.float16 or expr in self._held_in_half:
            return True
        return is_map(expr, "cast", "neg", "abs", "max", "min", "where") and all(Trait.FITS_HALF in a for a in args)

    def _is_ordinary(self, expr: Expr, magnitude: float) -> bool:
        """Whether the value is finite on ordinary data: it is no mask, logarithm or extreme of a row."""
        special = (
            isinstance(expr, Const) or is_map(expr, "log", "log2") or (isinstance(expr, Reduce) and expr.op != "sum")
        )
        if magnitude < math.inf or isinstance(expr, Load) or (not special and self._ordinary.issuperset(expr.args)):
            self._ordinary.add(expr)
        return expr in self._ordinary

    def _is_masked(self, expr: Expr, args: list[Trait]) -> bool:
        if is_map(expr, "mul", "div"):
            return Trait.CAPPED in args[0] and Trait.POSITIVE in args[1]
        return is_map(expr, "where", "add", "cast") and all(Trait.CAPPED in arg for arg in args)

    def _is_tame(self, expr: Expr, magnitude: float, args: list[Trait]) -> bool:
        if isinstance(expr, Const):
            return magnitude == 0 or 1 / MODERATE <= magnitude <= MODERATE
        if isinstance(expr, Load | Fetch) or not expr.dtype.is_floating_point:
            return True
        if is_map(expr, "exp", "exp2", "expm1", "pow", "tanh", "sigmoid", "erf", "sin", "cos"):
            return magnitude <= MODERATE
        if isinstance(expr, Reduce):
            return expr.op == "sum" and Trait.TAME in args[0]
        if is_map(expr, "where") and is_map(test := expr.args[0], "lt", "le") and test.args[0].dtype == expr.dtype:
            # A piecewise function, such as x > 0 ? x : exp(x), uses each piece where it is harmless.
            pieces = zip(expr.args[1:], args[1:], strict=True)
            if any(Trait.TAME in traits and not isinstance(piece, Const) for piece, traits in pieces):
                return True
        # A tiny constant that is added, as an epsilon is, does not set the magnitude.
        floor = is_map(expr, "add", "max")
        return all(
            Trait.TAME in traits or (floor and isinstance(arg, Const) and Trait.UNIT in traits)
            for arg, traits in zip(expr.args, args, strict=True)
        )

    def _range(self, expr: Expr) -> Range:
        if not expr.dtype.is_floating_point:
            found = affine.bounds(expr)
            if found is None:
                return -(2.0**63), 2.0**63
            low, high = found
            least = low if isinstance(low, int) else 1 if at_most(1, low) else -self._bucket.largest(low)
            return least, high if isinstance(high, int) else self._bucket.largest(high)
        if isinstance(expr, Const):
            return expr.value, expr.value
        if isinstance(expr, Reduce):
            low, high = self.range(expr.body)
            count = self._bucket.largest(expr.axis.size)
            if expr.op == "sum":
                return min(low, low * count), max(high, high * count)
            return ANYTHING if expr.op == "prod" else (low, high)
        return self._map_range(expr) if isinstance(expr, Map) else ANYTHING

    def _map_range(self, expr: Map) -> Range:
        first, last = self.range(expr.args[0]), self.range(expr.args[-1])
        match expr.op:
            case "add":
                return first[0] + last[0], first[1] + last[1]
            case "sub":
                return first[0] - last[1], 0.0 if _is_below(*expr.args) else first[1] - last[0]
            case "mul":
                low, high = _product(first, last)
                return max(low, 0.0) if expr.args[0] is expr.args[1] else low, high
            case "div" if first[0] >= 0 and _is_term_of(expr.args[0], expr.args[1], "sum"):
                return 0.0, 1.0
            case "div":
                return _product(first, _reciprocal(last))
            case "rsqrt":
                return _reciprocal((math.sqrt(max(first[0], 0)), math.sqrt(max(first[1], 0))))
            case "neg":
                return -first[1], -first[0]
            case "abs":
                return max(first[0], -first[1], 0.0), max(-first[0], first[1])
            case "max" | "min":
                pick = max if expr.op == "max" else min
                return pick(first[0], last[0]), pick(first[1], last[1])
            case "where":
                yes = self.range(expr.args[1])
                return min(yes[0], last[0]), max(yes[1], last[1])
            case "cast":
                return _rounded(first[0], expr.dtype), _rounded(first[1], expr.dtype)
            case "sin" | "cos":
                return -1.0, 1.0
        rising = _RISING.get(expr.op)
        return (rising(first[0]), rising(first[1])) if rising else ANYTHING


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


_RISING: dict[str, Callable[[float], float]] = {
    "exp": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "expm1": lambda x: _exp(x) - 1,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
}


def _product(first: Range, last: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in first for b in last]
    return min(corners), max(corners)


def _reciprocal(of: Range) -> Range:
    low, high = of
    if low > 0 or high < 0:
        return 1 / high, 1 / low
    return (0.0, math.inf) if low == 0 else ANYTHING


def _rounded(bound: float, dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    if abs(bound) > limits.max:
        return math.copysign(math.inf, bound)
    return 0.0 if abs(bound) < limits.tiny else bound


def _uncast(expr: Expr) -> Expr:
    return _uncast(expr.args[0]) if is_map(expr, "cast") else expr


def _is_below(term: Expr, peak: Expr) -> bool:
    """Whether `peak` is a maximum of which `term` is a candidate."""
    if is_map(peak, "max"):
        return any(arg is term or _is_below(term, arg) for arg in peak.args)
    return _is_term_of(term, peak, "max")


def _is_term_of(term: Expr, reduction: Expr, op: str) -> bool:
    """Whether `term` is one of those that `reduction` combines by `op`."""
    if not isinstance(reduction, Reduce) or reduction.op != op:
        return False
    places = (axis for axis in term.free - reduction.free if axis.size == reduction.axis.size)
    return any(substitute(reduction.body, {reduction.axis: axis}) is term for axis in places)
