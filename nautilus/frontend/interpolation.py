"""`interpolate` with a gradient that suits it.

While tracing, PyTorch makes it up to 16 gathers. The gradient of each would be a scatter that sorts its indices.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
LARGEST_REPEAT = 8  # up to which float32's 1 / n finds the same source as a division of integers
_LINEAR = ("linear", "bilinear", "trilinear", "bicubic")


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    resize = partial(
        torch.nn.functional.interpolate,
        size=size,
        scale_factor=scale_factor,
        mode=mode,
        align_corners=align_corners,
        recompute_scale_factor=recompute_scale_factor,
        antialias=antialias,
    )
    plain = not (antialias or mode == "area" or torch._C._are_functorch_transforms_active())
    if plain and input.requires_grad and torch.is_grad_enabled():
        result, given = resize(input.detach()), None if recompute_scale_factor else scale_factor
        scales = given if isinstance(given, list | tuple) else [given] * (input.ndim - 2)
        if gradient := _gradient(input.shape, result.shape, scales, mode, bool(align_corners)):
            return _WithGradient.apply(input, resize, gradient)  # type: ignore[no-any-return]
    return resize(input)


def _gradient(
    before: torch.Size, after: torch.Size, scales: Sequence[Any], mode: str, corners: bool
) -> Callable[[Tensor], Tensor] | None:
    """A sum where elements are only repeated, or else eager's own kernel if it can be traced."""
    repeats = list(map(_repeats, before[2:], after[2:], scales))
    if all(repeats) and (mode not in _LINEAR or set(repeats) == {1}):
        blocks = [n for pair in zip(before[2:], repeats, strict=True) for n in pair]
        return lambda grad: grad.reshape(*before[:2], *blocks).sum(tuple(range(3, 2 + len(blocks), 2)))
    static = all(isinstance(n, int | float | None) for n in (*before, *after, *scales))
    if not static or torch.are_deterministic_algorithms_enabled():
        return None
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    kernel = getattr(aten, f"{name}{len(scales)}d_backward")
    return lambda grad: kernel(grad, after[2:], before, *[corners] * (mode in _LINEAR), *scales)


def _repeats(before: Any, after: Any, scale: Any) -> int | None:
    whole = (n for n in range(1, LARGEST_REPEAT + 1) if scale is None or statically_known_true(scale == n))
    return next((n for n in whole if statically_known_true(after == before * n)), None)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> Tensor:
        ctx.gradient = gradient
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(grad), None, None
