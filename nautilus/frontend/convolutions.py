"""What surrounds the convolutions of an inference graph, arranged to suit cuDNN.

Biases are added outside the call, where they fuse. Activations lie with their channels last, as the tensor cores need
them: given any other layout, cuDNN transposes before and after each call.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeGuard

import torch

from nautilus.frontend.inplace import renamed
from nautilus.frontend.names import Names
from nautilus.frontend.short_convolutions import as_sum
from nautilus.frontend.values import Body, Index, Value
from nautilus.ir.algebra import Call, Definition, Program, Step, View
from nautilus.ir.build import flatten, unflatten
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import contiguous_strides, product

CHANNEL_MULTIPLE = 8  # of 16-bit numbers, which cuDNN's fast kernels need


def arrange_convolutions(program: Program, names: Names) -> Program:
    if not any(map(_is_convolution, program.steps)):
        return program
    for change in (_without_bias, _as_product):
        program = _changed(program, partial(change, names=names))
    program = _with_short_ones_lifted(program)
    return _with_channels_last(program, names) if sum(map(_prefers_channels_last, program.steps)) > 1 else program


def _with_short_ones_lifted(program: Program) -> Program:
    """Where channels lie last, or will, cuDNN does better with one channel to a group than a sum written out does."""
    fusing = {tensor for step in program.steps if isinstance(step, Definition) for tensor in step.reads}
    calls = filter(_is_convolution, program.steps)
    sums = {call: as_sum(call, call.writes[0] in fusing) for call in calls}
    go_last = sum(_prefers_channels_last(call) for call, own in sums.items() if not own) > 1

    def chosen(call: Call) -> Iterator[Step]:
        x, *_, groups = call.args
        stays = groups != 1 and _prefers_channels_last(call) and (go_last or x.strides[1] == 1)
        yield call if stays else sums[call] or call

    return _changed(program, chosen)


def _changed(program: Program, change: Callable[[Call], Iterable[Step]]) -> Program:
    groups = (change(s) if _is_convolution(s) else [s] for s in program.steps)
    return replace(program, steps=tuple(step for group in groups for step in group))


def _is_convolution(step: Step) -> TypeGuard[Call]:
    if not isinstance(step, Call) or step.function != "torch.ops.aten.convolution.default":
        return False
    tensors = (*step.args[:2], step.args[2] or step.args[1], *step.results)
    return all(isinstance(t, Tensor) and t.dtype == step.reads[0].dtype and t.dtype.is_floating_point for t in tensors)


def _defined(tensor: Tensor, body: Body, call: Call) -> Definition:
    return Definition(tensor, Value.over(tensor.shape, tensor.dtype, body).body, call.origin)


def _without_bias(call: Call, names: Names) -> Iterator[Step]:
    (x, weight, bias, *settings), (result,) = call.args, call.writes
    if bias is None:
        yield call
        return
    bare = replace(result, name=names.fresh(f"{result.name}_unbiased"))
    yield replace(call, args=(x, weight, None, *settings), results=(bare,))
    yield _defined(result, lambda i: Value.of(bare).at(i) + Value.of(bias).at(i[1:2]), call)


def _as_product(call: Call, names: Names) -> Iterator[Step]:
    """Windows that do not overlap are the rows of a matrix, which matters where cuDNN has too few channels."""
    (x, weight, _, stride, padding, dilation, transposed, _, groups), (result,) = call.args, call.writes
    window = weight.shape[1:]
    apart = tuple(stride) == window[1:] and not any(padding) and set(dilation) == {1}
    slow = x.dtype.itemsize == 2 and window[0] % CHANNEL_MULTIPLE != 0
    if not (apart and slow) or transposed or groups != 1 or weight.strides != contiguous_strides(weight.shape):
        yield call
        return
    places, length, channels = (result.shape[0], *result.shape[2:]), product(window), result.shape[1]
    rows = Tensor.dense(names.fresh("patches"), (product(places), length), x.dtype)
    columns = Tensor(names.fresh(f"{weight.name}_matrix"), (length, channels), x.dtype, (1, length))
    matrix = Tensor.dense(names.fresh(f"{result.name}_matrix"), (product(places), channels), x.dtype)

    def source(i: Index) -> Index:
        (image, *place), (channel, *tap) = unflatten(i[0], places), unflatten(i[1], window)
        return image, channel, *(at * step + offset for at, step, offset in zip(place, stride, tap, strict=True))

    yield _defined(rows, lambda i: Value.of(x).at(source(i)), call)
    yield View(columns, weight)
    yield Call("torch.ops.aten.mm.default", (rows, columns), {}, (matrix,), None, call.origin)
    yield _defined(result, lambda i: Value.of(matrix).at((flatten((i[0], *i[2:]), places), i[1])), call)


def _prefers_channels_last(step: Step) -> bool:
    if not _is_convolution(step):
        return False
    x, weight, *_, groups = step.args
    return len(x.shape) == 4 and x.dtype != torch.float64 and (groups == 1 or weight.shape[1] == 1)


def _channels_last(tensor: Tensor, name: str | None = None) -> Tensor:
    images, rows, columns, channels = contiguous_strides([tensor.shape[dim] for dim in (0, 2, 3, 1)])
    return replace(tensor, name=name or tensor.name, strides=(images, channels, rows, columns))


def _with_channels_last(program: Program, names: Names) -> Program:
    """Whatever only kernels and convolutions see changes its strides. The rest is copied at the border."""
    seen = {*program.inputs, *program.outputs}
    for step in program.steps:
        if _prefers_channels_last(step):
            seen.add(step.reads[1])
        elif not isinstance(step, Definition):
            seen.update(step.reads, step.writes)
    moved: dict[Tensor, Tensor] = {}

    def inside(tensor: Tensor) -> Tensor:
        if tensor in seen and tensor != _channels_last(tensor):
            return _channels_last(tensor, names.fresh(f"{tensor.name}_channels_last"))
        moved[tensor] = _channels_last(tensor)
        return tensor

    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Call) and _prefers_channels_last(step):
            given, wanted = step.args[0], step.writes[0]
            x, result = inside(given), inside(wanted)
            steps += [_defined(x, Value.of(given).at, step)] * (x != given)
            steps.append(replace(step, args=(x, *step.args[1:]), results=(result,)))
            steps += [_defined(wanted, Value.of(result).at, step)] * (result != wanted)
            continue
        for tensor in step.writes:
            follows = any(read in moved and read.shape[:2] == tensor.shape[:2] for read in step.reads)
            if follows and len(tensor.shape) == 4 and tensor not in seen:
                inside(tensor)
        steps.append(step)
    return renamed(replace(program, steps=tuple(steps)), moved)
