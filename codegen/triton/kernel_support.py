"""What Triton kernels may call, and what launches them. Generated modules carry copies of the parts that they use."""
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: F401  (for the host code)


def _jit(function: Any, **settings: Any) -> Any:
    """`triton.jit` with no line number in its cache key, so that a kernel built from another file is found."""
    jitted = triton.jit(function, **settings)
    jitted.starting_line_number = 1
    return jitted


class _Launcher:
    """Launches a kernel on a device's current stream, and after the first time skips Triton's search for it."""

    def __init__(self, kernel: Any, options: dict[str, Any]) -> None:
        self.kernel, self.options = kernel, options
        self.binaries: dict[tuple[int, ...], Any] = {}

    def __call__(self, device: torch.device, blocks: int, *args: Any) -> None:
        if blocks <= 0:
            return
        index = device.index
        if index is None:
            raise ValueError(f"{self.kernel.__name__} needs tensors on a CUDA device, not on {device}")
        if index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, blocks, *args)
            return
        # Triton makes one binary for each pattern of integers and addresses that are multiples of 16.
        # Given addresses, it does not ask the driver about each of them.
        values = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
        key = index, *[value % 16 == 0 for value in values if type(value) is int]
        if found := self.binaries.get(key):
            run, function, metadata, _ = found
            run(blocks, 1, 1, torch._C._cuda_getCurrentRawStream(index), function, metadata, None, None, None, *values)
        else:
            binary = self.kernel[(blocks,)](*args, **self.options)
            self.binaries[key] = binary.run, binary.function, binary.packed_metadata, binary


def _kernel(do_not_specialize: tuple[str, ...] = (), **options: Any) -> Any:
    """Every fused multiply-add is written out, integers wrap, and library functions keep subnormal numbers."""
    options |= {"enable_fp_fusion": False, "sanitize_overflow": False, "enable_reflect_ftz": False}
    return lambda function: _Launcher(_jit(function, do_not_specialize=do_not_specialize), options)


@_jit
def _follow_previous_kernel():
    # This kernel may start before the previous one ends. Once that one has, the next may start likewise.
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@_jit
def _pull_lines(data, lines, count: tl.constexpr):
    # One thread has the cache fetch the first 128-byte lines of this block's share of a tensor.
    share = tl.cdiv(lines, tl.num_programs(0))
    start = tl.program_id(0) * share
    size = (tl.minimum(tl.minimum(share, count), lines - start) * 128).to(tl.int32)
    address = (data.to(tl.int64) & -16) + start.to(tl.int64) * 128
    pull: tl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    tl.inline_asm_elementwise(pull, "=&r,l,r", [address, size], dtype=tl.int32, is_pure=False, pack=1)


@_jit
def _maximum(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@_jit
def _minimum(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@_jit
def _sum(a, b):
    # Builds to an add. Given a plain one, Triton 3.6 turns a sum of broadcast products into a dot in TF32.
    return tl.fma(a, tl.full((), 1.0, a.dtype), b)


@_jit
def _awaited(product):
    # Builds to nothing. Without a use, Triton leaves a product running into the loop's next step, and ptxas 12 then
    # reuses the registers of its left operand.
    return tl.fma(product, 1.0, -0.0)


@_jit
def _product(a, b):
    return a * b


@_jit
def _add(a, b):
    return a + b


@_jit
def _recur(a_decay, a, b_decay, b):
    return a_decay * b_decay, tl.fma(b_decay, a, b)


@_jit
def _log_add_exp(a, b):
    larger = _maximum(a, b)
    return tl.where(tl.abs(larger) == float("inf"), larger, larger + libdevice.log1p(libdevice.exp(-tl.abs(a - b))))


@_jit
def _merge_sorted(a, b):
    # The larger of each pair, with one side reversed, are the best of both, and first fall and then rise.
    return tl.bitonic_merge(tl.maximum(a, tl.flip(b, len(b.shape) - 1)), descending=True)


@_jit
def _exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@_jit
def _reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@_jit
def _sigmoid(x):
    return _reciprocal(1.0 + _exp2(x * -1.4426950408889634))


@_jit
def _tanh(x):
    # 1 - 2 / (exp(2x) + 1) cancels near zero, where a polynomial takes over.
    far = tl.fma(_reciprocal(_exp2(x * 2.8853900817779268) + 1.0), -2.0, 1.0)
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 0.01573968, -0.05230396), square, 0.13315298), square, -0.33332768)
    return tl.where(square < 0.36, x * tl.fma(series, square, 1.0), far)


@_jit
def _divide(a, b):
    # Correctly rounded, so that a whole quotient is whole.
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@_jit
def _divide_by_shared(a, b):
    # The same with no branch, where many elements share a divisor: one exact reciprocal, and a correction for each.
    # The divisor is first brought away from the ends of the range, where its reciprocal would lose bits.
    scale = tl.where(tl.abs(b) < 2.0**-64, 2.0**64, tl.where(tl.abs(b) > 2.0**64, 2.0**-64, 1.0))
    a, b = a * scale, b * scale
    inverse = _divide(tl.full((), 1.0, tl.float32), b)
    rough = a * inverse
    rest = tl.fma(rough, -b, a)
    return tl.where((rest != 0) & (tl.abs(rest) < float("inf")), tl.fma(rest, inverse, rough), rough)


@_jit
def _floor_divide(a, b):
    rest = a % b
    return a // b - ((rest != 0) & ((rest < 0) != (b < 0))).to(rest.dtype)


@_jit
def _floor_remainder(rest, b):
    # From the remainder that has the sign of the dividend to the one that has the sign of the divisor.
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@_jit
def _floor_divide_floats(a, b):
    # As in Python: the quotient that goes with the exact remainder, which floor(a / b) need not be.
    rest = libdevice.fmod(a, b)
    quotient = _divide(a - rest, b) - ((rest != 0) & ((rest < 0) != (b < 0))).to(rest.dtype)
    whole = tl.floor(quotient)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return tl.where(b == 0, a / b, tl.where(quotient == 0, a / b * 0, whole))


@_jit
def _byte_of(x):
    # The mask is kept from LLVM. Without it, ptxas 12.8 loses every second byte of a conversion to fp8.
    word = x.to(tl.uint8, bitcast=True).to(tl.int32)
    word = tl.inline_asm_elementwise("and.b32 $0, $1, 255;", "=r,r", [word], dtype=tl.int32, is_pure=True, pack=1)
    return word.to(tl.uint8)


@_jit
def _overflowing(x, overflows, dtype: tl.constexpr):
    # The GPU's conversion to fp8 saturates. The code after the largest number is infinity, or else NaN.
    return (_byte_of(x.to(dtype)) + overflows.to(tl.uint8)).to(dtype, bitcast=True)
