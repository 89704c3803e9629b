"""What host code may call. Generated modules carry copies of the parts that they use."""

import math  # noqa: F401  (for the calls that a program makes)
import operator  # noqa: F401
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def _allocator(device: torch.device) -> Any:
    """What makes a tensor of a shape, strides and type. On the current GPU it can skip PyTorch's dispatcher."""
    if device.index is not None and device.index == torch.cuda.current_device():
        guards: Any = torch._C._dynamo.guards
        return guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _leaves(result: Any) -> Any:
    return [result] if isinstance(result, torch.Tensor) else tree_leaves(result)


def _has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    if tensor.stride() == strides or tensor.numel() == 0:
        return True
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def _laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`tensor`, copied if it has other strides than the kernels expect."""
    if _has_strides(tensor, strides):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def _aligned(tensor: torch.Tensor, span: int) -> torch.Tensor:
    """`tensor`, copied unless it starts on the 16-byte boundary that the copy engine needs."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class _LastChecked:
    """`same(*tensors)` tells in one step whether they are like those that last passed the checks."""

    same: Any = staticmethod(lambda *_: False)

    def remember(self, *tensors: torch.Tensor) -> None:
        guards: Any = torch._C._dynamo.guards
        self.same = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _expect_tensor(name: str, value: Any, dtype: torch.dtype, rank: int) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype != dtype:
        raise TypeError(f"{name} must be of type {dtype}, not {value.dtype}")
    if value.ndim != rank:
        raise ValueError(f"{name} must have {rank} dimensions, not shape {tuple(value.shape)}")


def _expect_size(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, and these kernels were made for {low} to {high}")


def _expect_device(name: str, device: torch.device, kind: str) -> None:
    if device.type != kind:
        raise ValueError(f"{name} must be on a {kind} device, not on {device}")


def _expect_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")


def _expect_strides(name: str, tensor: torch.Tensor, strides: tuple[int, ...]) -> None:
    if not _has_strides(tensor, strides):
        raise ValueError(f"{name} must have strides {strides}, not {tensor.stride()}")
