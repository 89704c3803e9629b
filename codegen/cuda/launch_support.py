"""What builds and launches CUDA kernels. Generated modules carry copies of the parts that they use."""

import ctypes
import functools
import hashlib
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if int(status):
        raise RuntimeError(f"CUDA failed with {status!r}")
    return values[0] if values else None


def _compiled(source: str) -> tuple[bytes, str]:
    """The binary and the assembler's report. Every fused multiply-add is written out in the source."""
    options = [b"-arch=sm_90a", b"-std=c++17", b"--fmad=false", b"--ptxas-options=-v", b"--diag-suppress=177,550"]
    options += [b"--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))  # a cached build comes with no report
    key = hashlib.sha256(repr((source, options, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    with suppress(OSError, TypeError):
        cache = get_cache_manager(key)
        return Path(cache.get_file("kernel.cubin")).read_bytes(), Path(cache.get_file("kernel.log")).read_text()
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * _result(nvrtc.nvrtcGetProgramLogSize(program))
    _result(nvrtc.nvrtcGetProgramLog(program, log))
    if int(status):
        raise RuntimeError(log.decode())
    binary = b" " * _result(nvrtc.nvrtcGetCUBINSize(program))
    _result(nvrtc.nvrtcGetCUBIN(program, binary))
    _result(nvrtc.nvrtcDestroyProgram(program))
    with suppress(OSError):
        get_cache_manager(key).put(log, "kernel.log")
        get_cache_manager(key).put(binary, "kernel.cubin")
    return binary, log.decode()


def _enter_context(device: int) -> None:
    """A thread has no CUDA context until PyTorch first calls the runtime in it."""
    if not int(_result(driver.cuCtxGetCurrent())):
        _result(driver.cuCtxSetCurrent(_result(driver.cuDevicePrimaryCtxRetain(device))))


@functools.lru_cache(maxsize=4096)
def _encoded_map(device: int, address: int, width: int, *layout: tuple[int, ...]) -> Any:
    """The fastest dimension comes first, and there are always five. An element is `width` bytes."""
    shape, strides, box = (
        [*reversed(part), *[fill] * (5 - len(part))] for part, fill in zip(layout, (1, 16, 1), strict=True)
    )
    _enter_context(device)
    return _result(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * width}"),
            5,
            address,
            [driver.cuuint64_t(size) for size in shape],
            [driver.cuuint64_t(width * stride) for stride in strides[1:]],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * 5,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{width * box[0]}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _tensor_map(tensor: torch.Tensor, shape: list[int], strides: list[int], box: list[int]) -> Any:
    if 0 in shape:
        return None  # there is nothing to launch
    layout = tuple(shape), tuple(strides), tuple(box)
    return _encoded_map(tensor.device.index, tensor.data_ptr(), tensor.element_size(), *layout)


class _CudaKernel:
    """`kinds` has a letter for each argument: map, pointer, double or quad word.

    A thread block takes `each` blocks at a time. If they are `persistent`, only as many start as the GPU can hold.
    """

    def __init__(
        self,
        name: str,
        kinds: str,
        threads: int,
        shared_bytes: int,
        cluster: int,
        each: int,
        persistent: bool,
        source: str,
    ) -> None:
        self.name, self.kinds, self.threads, self.shared_bytes = name, kinds, threads, shared_bytes
        self.cluster, self.each, self.persistent, self.source = cluster, each, persistent, source
        self.loaded: dict[int, tuple[Any, int]] = {}
        self.pointers, self.maps = ([at for at, kind in enumerate(kinds, 1) if kind == wanted] for wanted in "pm")
        self.layout = struct.Struct("q" + "".join("d" if kind == "d" else "q" for kind in kinds))
        self.prepared = threading.local()
        self.early = driver.CUlaunchAttribute()
        self.early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self.early.value.programmaticStreamSerializationAllowed = 1

    def _load(self, device: int) -> tuple[Any, int]:
        card = torch.cuda.get_device_properties(device)
        if (card.major, card.minor) != (9, 0):
            raise ValueError(f"{self.name} was made for sm_90a, and cannot run on {card.name}")
        module = _result(driver.cuModuleLoadData(_compiled(self.source)[0]))
        function = _result(driver.cuModuleGetFunction(module, self.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _result(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        wide = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        _result(driver.cuFuncSetAttribute(function, wide, self.cluster > 8))
        each = _result(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, self.threads, self.shared_bytes))
        self.loaded[device] = function, max(each, 1) * card.multi_processor_count // self.cluster * self.cluster
        return self.loaded[device]

    def _prepare(self, device: int, blocks: int, stream: int) -> tuple[Any, ...]:
        """All that stays the same from one launch to the next. Each thread has its own, as it holds the arguments."""
        _enter_context(device)
        function, resident = self.loaded.get(device) or self._load(device)
        config = driver.CUlaunchConfig()
        config.gridDimX = min(-(-blocks // self.each), resident if self.persistent else blocks)
        config.blockDimX, config.sharedMemBytes = self.threads, self.shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = driver.CUstream(stream)
        config.attrs, config.numAttrs = [self.early], 1
        words = (ctypes.c_int64 * (1 + len(self.kinds)))()
        places = (ctypes.c_void_p * len(words))(*(ctypes.addressof(words) + 8 * at for at in range(len(words))))
        prepared = vars(self.prepared)
        if len(prepared) > 256:
            prepared.clear()
        found = prepared[device, blocks, stream] = config, function, words, places  # type: ignore[index]
        return found

    def __call__(self, device: torch.device, blocks: int, *args: Any) -> None:
        if blocks <= 0:
            return
        index = device.index
        if index is None:
            raise ValueError(f"{self.name} needs tensors on a CUDA device, not on {device}")
        if index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, blocks, *args)
            return
        key: Any = index, blocks, torch._C._cuda_getCurrentRawStream(index)
        config, function, words, places = vars(self.prepared).get(key) or self._prepare(*key)
        values: list[Any] = [blocks, *args]
        for at in self.pointers:
            values[at] = values[at].data_ptr()
        for at in self.maps:
            places[at], values[at] = values[at].getPtr(), 0
        self.layout.pack_into(words, 0, *values)
        returned = driver.cuLaunchKernelEx(config, function, ctypes.addressof(places), 0)
        if returned[0]:
            _result(returned)
