"""The long tail of ATen, which PyTorch's own decompositions bring down to operators that have a rule."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from nautilus.frontend.lists import list_decompositions
from nautilus.frontend.rules import rule_for

aten = torch.ops.aten
MOST_EDGES_COUNTED = 32
_BEYOND_CORE = (
    aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training, aten._batch_norm_with_update_functional, aten._batch_norm_no_update,
    aten.native_batch_norm, aten.native_batch_norm_backward, aten.batch_norm_backward, aten.native_group_norm,
    aten.native_group_norm_backward, aten.native_layer_norm_backward, aten.leaky_relu, aten.hardtanh,
    aten.nll_loss2d_forward, aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad2d, aten.dist,
    aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.cudnn_batch_norm_backward, aten.narrow_copy,
    aten.permute_copy, aten.view_copy.default, aten.unbind_copy, aten.take.default,
)  # fmt: skip
# Each of these is one good kernel in PyTorch, and would decompose to something that cannot be lifted either.
_KEPT_WHOLE = (
    aten.embedding_dense_backward, aten.index_add, aten.col2im, aten.unfold_backward, aten.grid_sampler_2d,
    aten._scaled_dot_product_flash_attention_for_cpu,
)  # fmt: skip


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Any] = {**_core_aten_decompositions_post_autograd(), **get_decompositions(_BEYOND_CORE)}
    ours: dict[Any, Callable[..., Any]] = {
        aten.linalg_vector_norm.default: _norm_from_the_front,
        aten._cdist_forward.default: _distances,
        aten.addbmm.default: _for_real_numbers(_summed_products),
        aten.bucketize.Tensor: _bucket,
        **list_decompositions(),
    }
    return ours | {
        operator: _for_real_numbers(decomposition)
        for operator, decomposition in table.items()
        if rule_for(operator) is None
        and operator.overloadpacket not in _KEPT_WHOLE
        and torch.Tag.nondeterministic_seeded not in operator.tags
    }


def _norm_from_the_front(x: torch.Tensor, order: Any = 2, dims: Any = None, *args: Any, **kwargs: Any) -> Any:
    """In torch 2.11, a traced norm keeps a dimension of size 1 that is counted from the back."""
    if not x.ndim or min(dims or [0]) >= 0:
        return NotImplemented
    return aten.linalg_vector_norm.default(x, order, [dim % x.ndim for dim in dims], *args, **kwargs)


def _distances(x: torch.Tensor, y: torch.Tensor, order: float, _: Any) -> Any:
    return torch.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], order, -1) if x.shape[-1] else NotImplemented


def _summed_products(addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> Any:
    return torch.addmm(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


def _bucket(x: torch.Tensor, edges: torch.Tensor, out_int32: bool = False, right: bool = False) -> Any:
    """Counting beats a search among few edges. A NaN lies past them all."""
    if not statically_known_true(edges.numel() <= MOST_EDGES_COUNTED) or not x.ndim:
        return NotImplemented
    ahead = edges > x[..., None] if right else edges >= x[..., None]
    return (~ahead).sum(-1, dtype=torch.int32 if out_int32 else torch.int64).contiguous()


def is_decomposed(operator: Any) -> bool:
    return str(operator) in _decomposed_names()  # a node's record of its operator is a copy, which equals nothing


@cache
def _decomposed_names() -> frozenset[str]:
    return frozenset(str(operator) for operator in decompositions() if rule_for(operator) is None)


def _for_real_numbers(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) and leaf.is_complex() for leaf in tree_leaves((args, kwargs))):
            return NotImplemented
        return decomposition(*args, **kwargs)

    return decomposed
