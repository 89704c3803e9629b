import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from typing import Any


def _allocator(device: torch.device) -> Any:
    """What makes a tensor of a shape, strides and type. On the current GPU it can skip PyTorch's dispatcher."""
    if device.index is not None and device.index == torch.cuda.current_device():
        guards: Any = torch._C._dynamo.guards
        return guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _aligned(tensor: torch.Tensor, span: int) -> torch.Tensor:
    """`tensor`, copied unless it starts on the 16-byte boundary that the copy engine needs."""
    if tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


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
def _maximum(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@_jit
def _awaited(product):
    # Builds to nothing. Without a use, Triton leaves a product running into the loop's next step, and ptxas 12 then
    # reuses the registers of its left operand.
    return tl.fma(product, 1.0, -0.0)


@_jit
def _exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@_kernel(num_warps=8, num_stages=3)
def attention_b175d649(q_tiles, k_tiles, v_tiles, out_tiles):
    block = tl.program_id(0)
    h = block // 32
    first = block % 32 * 128
    i = first + tl.arange(0, 128)
    queries = q_tiles.load([h, first, 0]).reshape(128, 128)
    peak = tl.full((128,), float("-inf"), tl.float32)
    total = tl.full((128,), 0.0, tl.float32)
    mixed = tl.full((128, 128), 0.0, tl.float32)
    for j_start in range(0, first, 128):
        t1 = tl.dot(queries, tl.trans(k_tiles.load([h, j_start, 0]).reshape(128, 128)))
        scores = t1 * 0.12751743082459868
        new_peak = _maximum(peak, tl.reduce(scores, 1, _maximum))
        weights = _exp2(scores - new_peak[:, None])
        repair = _exp2(peak - new_peak)
        total = tl.fma(total, repair, tl.sum(weights, 1))
        mixed = _awaited(tl.dot(weights.to(tl.bfloat16), v_tiles.load([h, j_start, 0]).reshape(128, 128), mixed * repair[:, None]))
        peak = new_peak
    for j_start_1 in range(first, first + 128, 128):
        j_start_1 = tl.multiple_of(j_start_1, 128)
        j = j_start_1 + tl.arange(0, 128)
        t2 = tl.dot(queries, tl.trans(k_tiles.load([h, j_start_1, 0]).reshape(128, 128)))
        scores = tl.where(j[None, :] <= i[:, None], t2 * 0.12751743082459868, float("-inf"))
        new_peak = _maximum(peak, tl.reduce(scores, 1, _maximum))
        weights = _exp2(scores - new_peak[:, None])
        repair = _exp2(peak - new_peak)
        total = tl.fma(total, repair, tl.sum(weights, 1))
        mixed = _awaited(tl.dot(weights.to(tl.bfloat16), v_tiles.load([h, j_start_1, 0]).reshape(128, 128), mixed * repair[:, None]))
        peak = new_peak
    out_tiles.store([h, first, 0], (mixed / total[:, None]).to(tl.bfloat16).reshape(1, 128, 128))


def attention(q, k, v):
    device = q.device
    allocate = _allocator(device)
    out = allocate((32, 4096, 128), (524288, 128, 1), torch.bfloat16)
    q_aligned = _aligned(q, 16777216)
    k_aligned = _aligned(k, 16777216)
    v_aligned = _aligned(v, 16777216)
    attention_b175d649(
        device,
        1024,
        TensorDescriptor(q_aligned, [32, 4096, 128], [524288, 128, 1], [1, 128, 128]),
        TensorDescriptor(k_aligned, [32, 4096, 128], [524288, 128, 1], [1, 128, 128]),
        TensorDescriptor(v_aligned, [32, 4096, 128], [524288, 128, 1], [1, 128, 128]),
        TensorDescriptor(out, [32, 4096, 128], [524288, 128, 1], [1, 128, 128]),
    )
    del q_aligned, k_aligned, v_aligned
    return (out,)
