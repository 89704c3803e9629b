"""The call path: from a graph's arguments to the function that was compiled for their sizes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from nautilus.frontend.lift import Lifted
from nautilus.ir.algebra import Program
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket

Function: TypeAlias = Callable[..., Sequence[Any]]
Reader: TypeAlias = Callable[[Sequence[Any]], int]
SHORTEST_GROWING = 16
_precision = torch._C._get_fp32_precision_getter  # unlike the public getters, it serves both ways of setting the flag


@dataclass(frozen=True)
class _Built:
    """A function for `bucket`, which was first called at `sizes`."""

    function: Function
    precision: str
    sizes: Bucket
    bucket: Bucket

    def serves(self, sizes: Bucket) -> bool:
        within = (self.sizes.limit(s) <= sizes.limit(s) <= self.bucket.limit(s) for s in sizes.hints)
        return self.precision == _precision("cuda", "matmul") and all(within)


class Dispatcher:
    """Runs a lifted graph. `build(program, args)` is called once for each bucket and float32 matmul precision."""

    def __init__(self, lifted: Lifted, build: Callable[[Program, Sequence[Any]], Function]) -> None:
        self._program, self._constants, self._device = lifted.program, lifted.constants, lifted.device
        self._build = build
        self._symbols = symbol_readers(lifted.program)
        self._readers = tuple(self._symbols.values())
        self._functions: dict[Any, Function] = {}
        self._history: list[_Built] = []
        self._building = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        args += self._constants
        return self._function(args)(*_taken(args))

    def unboxed(self, *args: Any) -> Sequence[Any]:
        args += self._constants
        return self._function(args)(*args)

    def _function(self, args: Sequence[Any]) -> Function:
        key: Any = _precision("cuda", "matmul")
        if self._readers:
            key = key, *[(abs(read(args) or 1) - 1).bit_length() for read in self._readers]
        return self._functions.get(key) or self._built(key, args)

    def _built(self, key: Any, args: Sequence[Any]) -> Function:
        with self._building:
            if key not in self._functions:
                sizes = Bucket({symbol: read(args) for symbol, read in self._symbols.items()})
                serving = (built.function for built in self._history if built.serves(sizes))
                self._functions[key] = next(serving, None) or self._new(sizes, args)
            return self._functions[key]

    def _new(self, sizes: Bucket, args: Sequence[Any]) -> Function:
        bucket = _with_room_to_grow(sizes, self._history[-1].bucket) if self._history else sizes
        # AOTAutograd watches each operator of a first call from Python, which would slow tuning several times over.
        with undisturbed_random_state(self._device), _disable_current_modes():
            function = self._build(replace(self._program, bucket=bucket), args)
        self._history.append(_Built(function, _precision("cuda", "matmul"), sizes, bucket))
        return function


def _with_room_to_grow(sizes: Bucket, last: Bucket) -> Bucket:
    """A length that has just crept out of its bucket, as a cache's does, will go on. It gets the next two in one."""
    crept = [size for symbol, size in sizes.hints.items() if size == last.limit(symbol) + 1 > SHORTEST_GROWING]

    def hint(symbol: sympy.Symbol, size: int) -> int:
        near = (2 * other - 1 for other in crept if abs(size - other) <= 1 and size != last.hints[symbol])
        return next(near, size)

    return Bucket({symbol: hint(symbol, size) for symbol, size in sizes.hints.items()})


def _taken(args: list[Any]) -> tuple[Any, ...]:
    """With the list emptied, the function can free a saved tensor as soon as it is done with it."""
    taken = tuple(args)
    args.clear()
    return taken


def undisturbed_random_state(device: torch.device) -> Any:
    readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return torch.random.fork_rng(devices=[device] if readable else [], device_type="cuda")


def symbol_readers(program: Program) -> dict[sympy.Symbol, Reader]:
    """How to find the value of each symbol among the arguments."""
    readers: dict[Any, Reader] = {}
    for at, formal in enumerate(program.inputs):
        if isinstance(formal, sympy.Symbol):
            readers[formal] = _reader(at)
        elif isinstance(formal, Tensor):
            for method, sizes in (("size", formal.shape), ("stride", formal.strides)):
                for dim, size in enumerate(sizes):
                    readers.setdefault(size, _reader(at, getattr(torch.Tensor, method), dim))
    return {symbol: readers[symbol] for symbol in program.bucket.hints}


def _reader(at: int, method: Callable[[Any, int], int] | None = None, dim: int = 0) -> Reader:
    return (lambda args: args[at]) if method is None else (lambda args: method(args[at], dim))
