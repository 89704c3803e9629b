import torch
import triton
import triton.language as tl
from typing import Any


def _allocator(device: torch.device) -> Any:
    """What makes a tensor of a shape, strides and type. On the current GPU it can skip PyTorch's dispatcher."""
    if device.index is not None and device.index == torch.cuda.current_device():
        guards: Any = torch._C._dynamo.guards
        return guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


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


@_kernel(num_warps=8)
def row_norm_599e5e8a(x, weight, out):
    block = tl.program_id(0)
    i = block
    j = tl.arange(0, 4096)
    row = tl.load(x + i * 3000 + j, j < 3000, 0.0, eviction_policy="evict_first").to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / 3000.0 + 1e-06)
    t1 = (row * scale * tl.load(weight + j, j < 3000, 0.0).to(tl.float32)).to(tl.bfloat16)
    tl.store(out + i * 3000 + j, t1, j < 3000)


def row_norm(x, weight):
    device = x.device
    n = x.size(0)
    allocate = _allocator(device)
    out = allocate((n, 3000), (3000, 1), torch.bfloat16)
    row_norm_599e5e8a(device, n, x, weight, out)
    return (out,)
