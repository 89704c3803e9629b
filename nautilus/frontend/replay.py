"""CUDA graphs: recording a function's launches once, and replaying them for the price of one."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nautilus.frontend.dispatch import Function, symbol_readers
from nautilus.ir.algebra import Call, Opaque, Program, Update
from nautilus.ir.expr import Tensor

MOST_RECORDINGS, MOST_KEYS_SEEN = 128, 1024
_UNSAFE_TAGS = {torch.Tag.cudagraph_unsafe, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WAITING = ("linalg", "index_put", "masked_scatter", "bincount", "histc", "ctc_loss")  # they may wait for the GPU
_REPLAYING = threading.RLock()  # recordings share their buffers and their pool


def replaying(program: Program, function: Function) -> Function:
    """`function` by way of CUDA graphs, or as it is, with a warning, if a graph cannot hold it."""
    obstacle = next(filter(None, (_obstacle(step) for step in program.steps if isinstance(step, Call))), None)
    if obstacle is None and any(isinstance(value, Opaque) for value in program.inputs):
        obstacle = "one of its inputs is not on the GPU"
    if obstacle is None:
        return _Replayer(program, function)
    warnings.warn(f"{program.name} runs without a CUDA graph, since {obstacle}", stacklevel=1)
    return function


def _obstacle(call: Call) -> str | None:
    values = tree_leaves((call.function, call.args, call.kwargs, call.results))
    if any(isinstance(value, Opaque) or getattr(value, "on_host", False) for value in values):
        return f"{call.origin.operator} needs the host"
    if isinstance(call.function, str) and call.function.startswith("torch.ops."):
        operator: Any = reduce(getattr, call.function.split(".")[1:], torch)
        waits = any(word in call.function for word in _WAITING) and not _has_only_integer_indices(call)
        if waits or operator._schema.is_mutable or _UNSAFE_TAGS.intersection(operator.tags):
            return f"{call.origin.operator} cannot be recorded"
    return None


def _has_only_integer_indices(call: Call) -> bool:
    return "index_put" in str(call.function) and all(t.dtype not in (torch.bool, torch.uint8) for t in call.reads)


class _Replayer:
    """A call is recorded when it comes a second time, and replayed from the third.

    A graph reads fixed addresses. An input that is seen to move is therefore copied to a buffer, unless it is a
    parameter or is written to: those get a recording for each address.
    """

    def __init__(self, program: Program, function: Function) -> None:
        self._name, self._function = program.name, function
        tensors = {at: value for at, value in enumerate(program.inputs) if isinstance(value, Tensor)}
        written = {step.tensor for step in program.steps if isinstance(step, Update)}
        self._written = {at for at, tensor in tensors.items() if tensor in written}
        self._readers = [*symbol_readers(program).values(), *(_number(at) for at, t in tensors.items() if t.on_host)]
        self._fixed = [at for at, tensor in tensors.items() if not tensor.on_host]
        self._copied: list[int] = []
        self._addresses: dict[int, int] = {}
        self._seen: set[Any] = set()
        self._recordings: dict[Any, _Recording] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        placed = self._fixed or self._copied
        if not placed or torch.cuda.is_current_stream_capturing():
            return self._function(*args)
        device = args[placed[0]].device
        with _REPLAYING, torch.cuda.device(device):
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            recording = self._recordings.get(self._key(stream, args))
            return recording.replay(args) if recording else self._first_calls(device, stream, args)

    def _key(self, stream: int, args: Sequence[Any]) -> Any:
        return stream, *[read(args) for read in self._readers], *[args[at].data_ptr() for at in self._fixed]

    def _first_calls(self, device: torch.device, stream: int, args: Sequence[Any]) -> Sequence[Any]:
        self._notice_moves(args)
        key = self._key(stream, args)
        if key not in self._seen:
            if len(self._seen) == MOST_KEYS_SEEN:
                self._seen.clear()
            self._seen.add(key)
            return self._function(*args)
        if len(self._recordings) == MOST_RECORDINGS:
            warnings.warn(f"{self._name} has {MOST_RECORDINGS} CUDA graphs, and gets no more", stacklevel=1)
            return self._function(*args)
        recording = _Recording(self._function, args, self._copied)
        results = recording.rehearse(args)
        recording.record(args, *_capturing(device, stream))
        self._recordings[key] = recording
        return results

    def _notice_moves(self, args: Sequence[Any]) -> None:
        moved = {
            at
            for at in self._fixed
            if self._addresses.setdefault(at, args[at].data_ptr()) != args[at].data_ptr()
            and at not in self._written
            and not isinstance(args[at], torch.nn.Parameter)
            and not hasattr(args[at], "_dynamo_static_input_type")
        }
        if moved:
            self._fixed = [at for at in self._fixed if at not in moved]
            self._copied = sorted({*self._copied, *moved})
            self._recordings.clear()
            self._seen.clear()


def _number(at: int) -> Callable[[Sequence[Any]], Any]:
    return lambda args: repr(args[at].item())  # as text, so that -0.0 is not 0.0, and NaN is NaN


@cache
def _capturing(device: torch.device, stream: int) -> tuple[Any, torch.cuda.Stream, list[Any]]:
    """A memory pool, a stream to record on, and a place for the graph that keeps the pool open.

    Results are copied out at once, so all graphs that take turns on one stream can share a pool.
    """
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream(device), []


class _Recording:
    def __init__(self, function: Function, args: Sequence[Any], copied: Sequence[int]) -> None:
        self._function, self._graph = function, torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # a later call may come from outside it
            self._buffers = {at: _span(args[at]).new_empty(_span(args[at]).shape) for at in copied}
        self._results: _Results

    def _loaded(self, args: Sequence[Any]) -> list[Any]:
        """The arguments, with buffers in place of those that move."""
        return [
            self._buffers[at].as_strided(arg.shape, arg.stride()) if at in self._buffers else arg
            for at, arg in enumerate(args)
        ]

    def _load(self, args: Sequence[Any]) -> None:
        if self._buffers:
            torch._foreach_copy_(list(self._buffers.values()), [_span(args[at]) for at in self._buffers])

    def rehearse(self, args: Sequence[Any]) -> Sequence[Any]:
        """Run on the buffers, so that nothing is left to load or allocate for good while recording."""
        self._load(args)
        loaded = self._loaded(args)
        return _Results(self._function(*loaded), loaded).copies(args)

    def record(self, args: Sequence[Any], pool: Any, stream: torch.cuda.Stream, first: list[Any]) -> None:
        loaded = self._loaded(args)
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            outputs = self._function(*loaded)
        first += [] if first else [self._graph]
        self._results = _Results(outputs, loaded)

    def replay(self, args: Sequence[Any]) -> Sequence[Any]:
        self._load(args)
        self._graph.replay()
        return self._results.copies(args)


class _Results:
    """A run's outputs, of which each call gets copies of its own that share memory in the same way."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        given = {_memory(value): at for at, value in enumerate(inputs) if _has_elements(value)}
        itself = {id(value): at for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        self._memories: dict[int, torch.Tensor] = {}
        self._makers = [self._maker(output, inputs, itself, given) for output in outputs]

    def _maker(self, output: Any, inputs: Sequence[Any], itself: dict[int, int], given: dict[int, int]) -> Any:
        if id(output) in itself:
            place = itself[id(output)]
            return lambda args, _: args[place]
        if not _has_elements(output):
            return lambda *_: output.clone() if isinstance(output, torch.Tensor) else output
        memory, shape, strides, offset = _memory(output), output.shape, output.stride(), output.storage_offset()
        if memory in given:
            # Several inputs may lie in one memory. A view belongs to the last that starts before it.
            sharing = [at for at, x in enumerate(inputs) if _has_elements(x) and _memory(x) == memory]
            at = max(sharing, key=lambda at: (inputs[at].data_ptr() <= output.data_ptr(), inputs[at].data_ptr()))
            offset -= inputs[at].storage_offset()
            return lambda args, _: args[at].as_strided(shape, strides, args[at].storage_offset() + offset)
        elements = output.untyped_storage().nbytes() // output.itemsize
        if memory not in self._memories and output.is_contiguous() and output.numel() == elements:
            self._memories[memory] = output
            return lambda _, copies: copies[memory]
        self._memories.setdefault(memory, output.as_strided((elements,), (1,), 0))
        dtype = output.dtype
        # With `set_`, and not as a view: autograd treats a view that a compiled function returns differently.
        return lambda _, copies: (
            copies[memory].new_empty(0, dtype=dtype).set_(copies[memory].untyped_storage(), offset, shape, strides)
        )

    def copies(self, args: Sequence[Any]) -> list[Any]:
        copies = {memory: torch.empty_like(whole) for memory, whole in self._memories.items()}
        if copies:
            torch._foreach_copy_(list(copies.values()), list(self._memories.values()))
        return [make(args, copies) for make in self._makers]


def _has_elements(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))
