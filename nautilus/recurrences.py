"""The one operator that PyTorch lacks and a scan needs: a first-order linear recurrence."""

from typing import Any

import torch

from nautilus.errors import NautilusError
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.series import solved_recurrence


def recurrence(decay: torch.Tensor, inflow: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """`h[t] = decay[t] * h[t - 1] + inflow[t]` along `dim`, from `h[0] = inflow[0]`. The two broadcast.

    It runs in eager too, and has gradients. Compiled, it is a scan that fuses with its neighbours.
    """
    dtype = torch.promote_types(decay.dtype, inflow.dtype)
    if not dtype.is_floating_point:
        raise NautilusError(f"recurrence needs floating tensors, not {dtype}")
    decay, inflow = torch.broadcast_tensors(decay.to(dtype), inflow.to(dtype))
    if not -inflow.ndim <= dim < inflow.ndim:
        raise NautilusError(f"recurrence cannot run along dimension {dim} of a tensor with {inflow.ndim}")
    result: torch.Tensor = operator(decay, inflow, dim % inflow.ndim)
    return result


@torch.library.custom_op("nautilus::recurrence", mutates_args=())
def operator(decay: torch.Tensor, inflow: torch.Tensor, dim: int) -> torch.Tensor:
    wide = arithmetic_type(inflow.dtype)
    return _result_like(decay, inflow, dim).copy_(solved_recurrence(decay.to(wide), inflow.to(wide), dim))


def _result_like(decay: torch.Tensor, inflow: torch.Tensor, dim: int) -> torch.Tensor:
    return inflow.new_empty(inflow.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    decay, _, ctx.dim = inputs
    ctx.save_for_backward(decay, output)


def _backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
    """The same recurrence, from the other end."""
    (decay, state), dim = ctx.saved_tensors, ctx.dim
    total = operator(decay.flip(dim).roll(1, dim), upstream.flip(dim), dim).flip(dim)
    first = torch.arange(state.shape[dim], device=state.device).view(-1, *[1] * (state.ndim - dim - 1)) == 0
    return torch.where(first, 0, total * state.roll(1, dim)), total, None


operator.register_fake(_result_like)
operator.register_autograd(_backward, setup_context=_save)
