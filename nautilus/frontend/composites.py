"""Operators that PyTorch would turn into a different one on each device, written out before it can.

They are replaced in Dynamo's graph, above autograd, so their gradients follow from these formulas.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map

from nautilus.frontend.interpolation import interpolate
from nautilus.ir.ops import arithmetic_type


@dataclass(frozen=True)
class Note:
    """What the ATen nodes that come from one node of Dynamo's graph know of it.

    `composite` names the operator that was written out, and `operands` is the type that it works in.
    """

    name: str
    composite: str | None = None
    operands: torch.dtype | None = None


def note_of(node: fx.Node) -> Note | None:
    note: Note | None = node.meta.get("custom", {}).get("nautilus")
    return note


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v = (_widened(x) for x in (query, key, value))
    if enable_gqa:
        k, v = (
            x if x.shape[-3] == q.shape[-3] else x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v)
        )
    if scale is None:
        scale = q.shape[-1] ** -0.5 if q.shape[-1] else 1.0
    scores = (q @ k.mT) * scale
    if is_causal:
        rows, columns = (torch.arange(length, device=q.device) for length in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:
        boolean = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -math.inf) if boolean else scores + attn_mask.to(scores.dtype)
    if dropout_p or scores.requires_grad or v.requires_grad or scores.shape[-1] == 0:
        # Gradients read the weights, so those of a fully hidden row must be zeros too.
        weighted: Tensor = torch.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p, True) @ v
        return weighted
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    return torch.where(peak == -math.inf, 0.0, (weights / weights.sum(-1, keepdim=True)) @ v)


def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    x = _widened(input)
    mean_square = (x * x).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normalised = x * torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normalised if weight is None else normalised * weight


def lstm_cell(
    input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    admit, forget, fresh, emit = map(torch.add, _gates(4, input, w_ih, b_ih), _gates(4, hx[0], w_hh, b_hh))
    cell = forget.sigmoid() * _widened(hx[1]) + admit.sigmoid() * fresh.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    new, old = _gates(3, input, w_ih, b_ih), _gates(3, hx, w_hh, b_hh)
    reset, update = ((new[gate] + old[gate]).sigmoid() for gate in (0, 1))
    fresh = (new[2] + reset * old[2]).tanh()
    return fresh + update * (_widened(hx) - fresh)


def _gates(count: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    gates = _widened(x) @ _widened(weight).T
    return (gates if bias is None else gates + _widened(bias)).chunk(count, -1)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.einsum("...j,oij->...oi", _widened(input2), _widened(weight))
    result = (halfway * _widened(input1)[..., None, :]).sum(-1)
    return result if bias is None else result + _widened(bias)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return _widened(v) * (_widened(g) / torch.norm_except_dim(_widened(v), 2, dim))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In place, PyTorch would draw a whole mask from its generator."""
    dropped = torch.nn.functional.dropout(input, p, training)
    return input.copy_(dropped) if inplace and dropped is not input else dropped


def _widened(x: Tensor) -> Tensor:
    return x.to(arithmetic_type(x.dtype))


_WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.scaled_dot_product_attention: attention,
    torch.ops.aten.scaled_dot_product_attention: attention,
    torch.ops.aten.scaled_dot_product_attention.default: attention,
    torch.nn.functional.rms_norm: rms_norm,
    torch.rms_norm: rms_norm,
    torch.lstm_cell: lstm_cell,
    torch.gru_cell: gru_cell,
    torch.bilinear: bilinear,
    torch._weight_norm: weight_norm,
}
# These call the operator themselves, so types and layouts are eager's already.
_STAND_INS: dict[Any, Any] = {torch.nn.functional.interpolate: interpolate, torch.nn.functional.dropout: dropout}


def prepare(module: fx.GraphModule) -> None:
    """Write out the composites in Dynamo's graph, and leave a `Note` on each node."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.meta["custom"] = {**node.meta.get("custom", {}), "nautilus": _prepared(node)}
            part.recompile()


def _prepared(node: fx.Node) -> Note:
    if node.target is torch.nn.functional.multi_head_attention_forward:
        return _with_our_attention(node)
    node.target = _STAND_INS.get(node.target, node.target)
    formula = _WRITTEN_OUT.get(node.target) if node.op == "call_function" else None
    eager: Any = node.meta.get("example_value")
    first = eager[0] if formula and isinstance(eager, tuple) else eager
    if formula is None or not isinstance(first, Tensor) or not first.is_floating_point() or first.is_nested:
        return Note(node.name)
    name = getattr(node.target, "__name__", formula.__name__)
    node.target = _as_eager_gives_it(formula, eager)
    return Note(node.name, name, first.dtype)


def _with_our_attention(node: fx.Node) -> Note:
    """Dynamo does not look inside `multi_head_attention_forward`, so a copy of it is given another SDPA to call."""

    def inner(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with torch._C._DisableAutocast():
            return attention(query, *args, **kwargs).to(query.dtype)

    outer: Any = node.target
    # The copy must not hand the call back to the original by way of a torch function mode.
    scope = {**outer.__globals__, "scaled_dot_product_attention": inner, "has_torch_function": lambda _: False}
    node.target = FunctionType(outer.__code__, scope, argdefs=outer.__defaults__)
    return Note(node.name, outer.__name__, node.meta["example_value"][0].dtype)


def _as_eager_gives_it(formula: Callable[..., Any], eager: Any) -> Callable[..., Any]:
    """Dynamo has traced the code that follows with eager's types and layouts, autocast included."""
    finishes = tree_map(_conversion_to, eager)

    def written_out(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return tree_map(lambda finish, result: finish(result), finishes, formula(*args, **kwargs))

    return written_out


def _conversion_to(eager: Tensor) -> Callable[[Tensor], Tensor]:
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in eager.stride()]
    order = sorted(range(eager.ndim), key=lambda dim: -strides[dim])
    dtype, back = eager.dtype, [order.index(dim) for dim in range(eager.ndim)]
    return lambda result: result.to(dtype).permute(order).contiguous().permute(back)
