"""Tensors for trials: copies with the caller's layout, fresh and hard values, and poisoned outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Kind = Literal["fresh", "huge", "offset"]
KINDS: tuple[Kind, ...] = ("fresh", "huge", "offset")
ALIGNMENT, SAMPLE = 256, 4096
HUGE_FACTOR, MASK_FACTOR = 8.0, 1e4
# The bits of NaNs that no arithmetic produces, by the size of an element.
_POISON = {2: (torch.int16, 0x7FDA), 4: (torch.int32, 0x7FDA5A5A), 8: (torch.int64, 0x7FFA5A5A5A5A5A5A)}


def memory_of(tensor: Tensor) -> Tensor:
    """The elements from a tensor's first to its last, holes included."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))


def copies(value: Any, count: int) -> list[Any]:
    """Copies with the strides and the alignment of `value`. What is not a tensor is shared."""
    if not isinstance(value, Tensor):
        return [value] * count
    memory, step = memory_of(value), ALIGNMENT // value.element_size()
    skew = value.storage_offset() % step
    pitch = -(-(skew + len(memory)) // step) * step
    rows = memory.new_empty((count, pitch))
    rows[:, skew : skew + len(memory)] = memory
    return [rows.as_strided(value.shape, value.stride(), n * pitch + skew) for n in range(count)]


def copy_of(value: Any) -> Any:
    return copies(value, 1)[0]


def bytes_of(values: Sequence[Any]) -> int:
    return sum(memory_of(value).nbytes for value in values if isinstance(value, Tensor))


@dataclass(frozen=True)
class Spread:
    """What new values keep of a floating tensor: its typical magnitude, and whether it is never negative."""

    scale: float
    positive: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Spread":
        memory = memory_of(tensor)
        sample = memory[:: len(memory) // SAMPLE | 1].double().cpu()
        sample = sample[sample.isfinite() & (sample != 0) & (sample.abs() < 1e30)]
        if not len(sample):
            return cls(1.0, False)
        # Warm-up calls often pass ones or uninitialised memory, which say nothing about the real values.
        scale = min(max(1.5 * float(sample.abs().median()), 1e-4), 1e4)
        return cls(scale, bool((sample > 0).all()) and len(sample.unique()) > 1)

    def redrawn(self, tensor: Tensor, kind: Kind, generator: torch.Generator) -> Tensor:
        """A copy with new values. Infinite and enormous elements stay, since they stand for a mask."""
        copy: Tensor = copy_of(tensor)
        limit = torch.finfo(tensor.dtype).max
        for part in memory_of(copy).split(1 << 25):
            old = part.to(torch.float64 if part.dtype == torch.float64 else torch.float32)
            new = torch.empty_like(old)
            new = new.uniform_(0.01, 1.33, generator=generator) if self.positive else new.normal_(generator=generator)
            if kind == "offset":
                new += 1000 if tensor.element_size() >= 4 else 30
            new *= self.scale * (HUGE_FACTOR if kind == "huge" else 1)
            part.copy_(torch.where(old.abs() > MASK_FACTOR * max(self.scale, 1), old, new.clamp_(-limit, limit)))
        return copy


class Draws:
    """Sets of arguments like `args`, the same each time that one is asked for. Only `floating` places are redrawn."""

    def __init__(self, args: Sequence[Any], floating: Sequence[int]) -> None:
        self._args = args
        self._spreads: Mapping[int, Spread] = {place: Spread.of(args[place]) for place in floating}

    def __iter__(self) -> Iterator[Kind]:
        return iter(KINDS if self._spreads else KINDS[:1])

    def __getitem__(self, kind: Kind) -> list[Any]:
        def drawn(place: int, arg: Any) -> Any:
            if place not in self._spreads:
                return copy_of(arg)
            generator = torch.Generator(arg.device).manual_seed(1000 * KINDS.index(kind) + place + 0x5EED)
            return self._spreads[place].redrawn(arg, kind, generator)

        return [drawn(place, arg) for place, arg in enumerate(self._args)]


class Poisoned(TorchFunctionMode):
    """Fills what `torch.empty` and its like return, so that an element that no kernel writes shows."""

    def __enter__(self) -> Any:
        # On a GPU, generated modules allocate by this shortcut, which no mode hears of.
        guards: Any = torch._C._dynamo.guards
        self._shortcut = guards._empty_strided_cuda
        guards._empty_strided_cuda = lambda *layout: _poisoned(self._shortcut(*layout))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *failure: Any) -> None:
        torch._C._dynamo.guards._empty_strided_cuda = self._shortcut  # type: ignore[attr-defined]
        super().__exit__(*failure)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        empty = getattr(func, "__name__", "").removeprefix("new_") in ("empty", "empty_like", "empty_strided")
        return _poisoned(result) if empty else result


def _poisoned(tensor: Tensor) -> Tensor:
    bits, pattern = _POISON.get(tensor.element_size(), (torch.uint8, int(tensor.dtype == torch.bool) or 0x7F))
    memory_of(tensor).view(bits).fill_(pattern)
    return tensor


def holds_poison(tensor: Tensor) -> bool:
    """Whether an element was surely never written. Narrow integers cannot tell, since every pattern is a value."""
    if tensor.element_size() not in _POISON or (tensor.element_size() < 8 and not tensor.is_floating_point()):
        return False
    bits, pattern = _POISON[tensor.element_size()]
    return bool((tensor.detach().view(bits) == pattern).any())
