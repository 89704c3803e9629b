"""Running generated Triton on the CPU: Triton's own interpreter, with the mends that it needs to agree with a GPU.

Left alone it rounds bfloat16 and fp8 wrongly, rounds twice in `fma`, cannot take loop limits from a tensor under
numpy 2.4, runs our reductions one element at a time, and knows neither libdevice nor inline assembly.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from nautilus.ir.ops import STANDARD_FUNCTIONS
from nautilus.source import TRITON_LOCK

# The interpreter holds these as unsigned integers.
_PACKED = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_LIBDEVICE = {"rint": torch.round} | {
    name: getattr(torch, name) for name in ("exp", "expm1", "fmod", "trunc", *STANDARD_FUNCTIONS)
}
_ASSEMBLY: dict[str, Callable[[Any], Any]] = {
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(_flushed(x))),
    "rcp.approx.ftz.f32": lambda x: _flushed(np.reciprocal(_flushed(x))),
    "and.b32": lambda word: word & 255,
}
_COMBINERS = {"_maximum": np.maximum, "_minimum": np.minimum, "_sum": np.add, "_product": np.multiply}


def interpret_kernels(namespace: dict[str, Any]) -> None:
    """Make the kernels of a generated module run in the interpreter."""
    for name, value in list(namespace.items()):
        if type(value) is namespace.get("_Launcher"):
            namespace[name] = partial(_launch, value.kernel.fn)
    namespace["libdevice"] = SimpleNamespace(**{name: partial(_by_torch, f) for name, f in _LIBDEVICE.items()})
    namespace["range"] = _range
    namespace["_follow_previous_kernel"] = namespace["_pull_lines"] = lambda *_: None


def _launch(kernel: Callable[..., None], device: torch.device, blocks: int, *args: Any) -> None:
    builder = interpreter.interpreter_builder
    with _interpreting():
        parameters = inspect.signature(kernel).parameters.values()
        values = [
            tl.full((), arg, parameter.annotation) if isinstance(arg, int | float) else interpreter._implicit_cvt(arg)
            for parameter, arg in zip(parameters, args, strict=True)
        ]
        for value, arg in zip(values, args, strict=True):
            if isinstance(arg, float):  # tl.full drops the sign of a zero
                value.handle.data[:] = arg
        builder.set_grid_dim(blocks, 1, 1)
        for block in range(blocks):
            builder.set_grid_idx(block, 0, 0)
            kernel(*values)


@contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    with TRITON_LOCK, np.errstate(all="ignore"), ExitStack() as undo:
        # Triton patches whichever of its two language modules it sees among a function's globals.
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        undo.callback(scope.restore)
        scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
        scope.set_attr(tl, "range", _range)
        scope.set_attr(tl, "reduce", _reduce)
        scope.set_attr(tl, "associative_scan", _scan)
        scope.set_attr(tl, "topk", _largest)
        scope.set_attr(tl, "bitonic_merge", lambda tile, descending: _largest(tile, tile.handle.data.shape[-1]))
        scope.set_attr(tl, "flip", lambda tile, dim: _like(tile, np.flip(tile.handle.data, dim).copy()))
        scope.set_attr(tl, "inline_asm_elementwise", _assembly)
        scope.set_attr(builder, "options", replace(builder.options, debug=True, sanitize_overflow=False))
        mends = {
            "cast_impl": _cast,
            "create_fp_to_fp": _cast,
            "create_dot": _dot,
            "create_fma": _fma,
            "create_splat": partial(_splat, builder.create_splat),
            "create_assert": _assert,
            "get_bf16": lambda value: _cast(builder.get_fp32(value), tl.bfloat16),
            "get_all_ones_value": lambda type: TensorHandle(~builder.get_null_value(type).data, type.scalar),
        }
        for name, mend in mends.items():
            scope.set_attr(builder, name, mend)
        yield


def _splat(usual: Callable[..., Any], type: Any, scalar: Any) -> Any:
    """The interpreter gives a comparison the type of its operands."""
    return usual(type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _numbers(handle: Any) -> Any:
    packed = _PACKED.get(handle.dtype.scalar.name)
    return handle.data if packed is None else torch.from_numpy(handle.data.copy()).view(packed).float().numpy()


def _cast(source: Any, type: Any, rounding: Any = None) -> Any:
    dtype, numbers = type.scalar, _numbers(source)
    packed = _PACKED.get(dtype.name)
    if packed is None:
        return TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    values = torch.from_numpy(numbers.astype(np.float32))
    if packed.itemsize == 1:  # the GPU's conversion saturates
        values = values.clamp(-torch.finfo(packed).max, torch.finfo(packed).max)
    return TensorHandle(values.to(packed).view(torch.uint8 if packed.itemsize == 1 else torch.uint16).numpy(), dtype)


def _dot(left: Any, right: Any, onto: Any, *precision: Any) -> Any:
    product = np.matmul(_numbers(left), _numbers(right), dtype=onto.data.dtype)
    return TensorHandle(product + onto.data, onto.dtype.scalar)


def _fma(x: Any, y: Any, z: Any) -> Any:
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise IndexError(message)


def _like(tile: Any, data: Any) -> Any:
    return tl.tensor(TensorHandle(data, tile.dtype), tile.type)


def _by_torch(function: Callable[..., torch.Tensor], *args: Any) -> Any:
    values = function(*(torch.from_numpy(arg.handle.data.copy()) for arg in args))
    return _like(tl.broadcast(args[0], args[-1])[0], values.numpy())


def _flushed(x: Any) -> Any:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * np.float32(0), x)


def _assembly(text: str, constraints: str, args: list[Any], **_: Any) -> Any:
    return _like(args[0], _ASSEMBLY[text.split()[0]](args[0].handle.data))


def _reduce(tile: Any, axis: int, combine: Any) -> Any:
    reduced = _COMBINERS[combine.__name__].reduce(tile.handle.data, axis)
    return interpreter.ReduceOps(axis, combine, False).to_tensor(reduced, tile.dtype)


def _scan(tiles: Any, axis: int, combine: Any) -> Any:
    """In a few steps over whole tiles, where Triton's own takes one for each element."""
    parts = list(tiles) if isinstance(tiles, tuple) else [tiles]
    shape = parts[0].handle.data.shape
    places = np.indices(shape)[axis]
    for reach in (1 << n for n in range(shape[axis].bit_length() - 1)):
        joined = combine(*(_like(part, np.roll(part.handle.data, reach, axis)) for part in parts), *parts)
        pairs = zip(joined if isinstance(tiles, tuple) else [joined], parts, strict=True)
        parts = [_like(old, np.where(places < reach, old.handle.data, new.handle.data)) for new, old in pairs]
    return parts if isinstance(tiles, tuple) else parts[0]


def _largest(tile: Any, count: int) -> Any:
    best = np.flip(np.sort(tile.handle.data), -1)[..., :count].copy()
    return tl.tensor(TensorHandle(best, tile.dtype), tl.block_type(tile.dtype, list(best.shape)))


def _range(*limits: Any, num_stages: int = 1) -> Iterator[Any]:
    """As on the GPU, the index is a tensor, of the widest type among the limits."""
    tensors = [interpreter.interpreter_semantic.to_tensor(limit) for limit in limits]
    dtype = tl.int64 if any(limit.dtype == tl.int64 for limit in tensors) else tl.int32
    for index in range(*(limit.handle.data.item() for limit in tensors)):
        yield tl.full((), index, dtype)
