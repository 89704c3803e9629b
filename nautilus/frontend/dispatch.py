"""The call path: from a graph's arguments to the function that was compiled for their sizes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import sympy
import torch

from nautilus.frontend.lift import Lifted
from nautilus.ir.algebra import Program
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket

Function: TypeAlias = Callable[..., Sequence[Any]]
Reader: TypeAlias = Callable[[Sequence[Any]], int]
_precision = torch._C._get_fp32_precision_getter  # unlike the public getters, it serves both ways of setting the flag


class Dispatcher:
    """Runs a lifted graph. `build(program, args)` is called once for each bucket and float32 matmul precision."""

    def __init__(self, lifted: Lifted, build: Callable[[Program, Sequence[Any]], Function]) -> None:
        self._program, self._constants, self._device = lifted.program, lifted.constants, lifted.device
        self._build = build
        self._symbols = symbol_readers(lifted.program)
        self._readers = tuple(self._symbols.values())
        self._functions: dict[Any, Function] = {}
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
                bucket = Bucket({symbol: read(args) for symbol, read in self._symbols.items()})
                with undisturbed_random_state(self._device):
                    self._functions[key] = self._build(replace(self._program, bucket=bucket), args)
            return self._functions[key]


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
