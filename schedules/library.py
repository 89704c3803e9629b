"""A stage that is only a matrix product may go to cuBLAS."""

import torch

from nautilus.ir.affine import linear
from nautilus.ir.algebra import Call, Origin, View
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Expr, Fetch, Reduce, Tensor, is_map
from nautilus.ir.sizes import Bucket, Size, at_most, exact_quotient
from nautilus.ir.space import Choice, Setting
from nautilus.ir.strides import VECTOR_BYTES, contiguous_axis
from nautilus.ir.tile import HostStep
from nautilus.schedules.cost import LAUNCH_US, MEMORY_LATENCY_US, is_misaligned
from nautilus.schedules.nest import Nest
from nautilus.schedules.products import multiplies_bytes, stored_value

LIBRARY = "cublas"
_SHARE_OF_PEAK = 0.88
_ODD_OPERAND, _ODD_RESULT = 5, 1.5  # how many times as long a 16-bit product then takes


def _view(name: str, tensor: Tensor, offset: Expr, axes: list[Axis | None]) -> View | None:
    form = linear(offset)
    if not form.terms.keys() <= set(axes) or not all(at_most(0, s) for s in (form.constant, *form.terms.values())):
        return None
    shape = tuple(axis.size if axis else 1 for axis in axes)
    strides: tuple[Size, ...] = tuple(form.terms.get(axis, 0) if axis else 1 for axis in axes)
    return View(Tensor(name, shape, tensor.dtype, strides), tensor, form.constant)


def library_steps(nest: Nest) -> list[HostStep] | None:
    """Views and one call that do what the nest does, if it is `a @ b` or `bias + a @ b` on stored matrices."""
    (store, *others), bias = nest.stores, None
    total = store.value.args[0] if is_map(store.value, "cast") else store.value
    if is_map(total, "add"):
        bias, total = sorted(map(stored_value, total.args), key=lambda arg: isinstance(arg, Reduce))
    if others or store.scatter or not (isinstance(total, Reduce) and total.op == "sum" and is_map(total.body, "mul")):
        return None
    loaded = [*map(stored_value, total.body.args), *([bias] if bias else [])]
    of_bytes = multiplies_bytes(total.body) and store.tensor.dtype == torch.int32 and not bias
    dtype = torch.int8 if of_bytes else store.tensor.dtype
    fetches = [f for f in loaded if isinstance(f, Fetch) and f.mask is TRUE and f.dtype == dtype]
    if (
        len(fetches) != len(loaded)
        or not (of_bytes or dtype.is_floating_point)
        or any(f.tensor.on_host for f in fetches)
    ):
        return None
    left, right = sorted(fetches[:2], key=lambda f: [axis not in f.free for axis in nest.axes])
    batch, rows, columns = (
        [axis for axis in nest.axes if (axis in left.free, axis in right.free) == kind]
        for kind in ((True, True), (True, False), (False, True))
    )
    if max(map(len, (batch, rows, columns))) > 1 or len(batch + rows + columns) < len(nest.axes) or not rows + columns:
        return None
    row, column = next(iter(rows), None), next(iter(columns), None)
    bias_axes: list[Axis | None] = [column] if bias and not batch and bias.free == {column} else [*batch, row, column]
    views = [
        *(_view("bias", f.tensor, f.offset, bias_axes) for f in fetches[2:]),
        _view("left", left.tensor, left.offset, [*batch, row, total.axis]),
        _view("right", right.tensor, right.offset, [*batch, total.axis, column]),
        _view("result", store.tensor, store.offset, [*batch, row, column]),
    ]
    made = [view for view in views if view]
    if len(made) != len(views):
        return None
    function = (
        "torch." + {(0, 0): "mm", (1, 0): "bmm", (0, 1): "addmm", (1, 1): "baddbmm"}[len(batch), len(fetches) - 2]
    )
    *operands, result = (view.tensor for view in made)
    if of_bytes:
        if not _suits_int_mm(*made):
            return None
        function = "torch._int_mm"
    return [*made, Call(function, tuple(operands), {"out": result}, (), None, Origin(function))]


def _suits_int_mm(left: View, right: View, result: View) -> bool:
    """cuBLAS multiplies int8 only in matrices of more than 16 rows, with aligned lines that run along the sum."""
    if len(result.tensor.shape) != 2:
        return False
    (rows, depth), columns = left.tensor.shape, result.tensor.shape[1]
    dense = [view.tensor.strides for view in (left, right, result)] == [(depth, 1), (1, depth), (columns, 1)]
    aligned = all(exact_quotient(size, 16) is not None for size in (depth, columns, left.offset, right.offset))
    return dense and aligned and at_most(17, rows)


def _has_odd_lines(offset: Expr, bucket: Bucket) -> bool:
    along = contiguous_axis(offset)
    return along is not None and bucket.typical(along.size) % (VECTOR_BYTES // 2) != 0


def library_choice(nest: Nest, bucket: Bucket, memory_us: float, setting: Setting) -> Choice:
    (total,) = nest.reductions
    target, itemsize = setting.target, nest.stores[0].tensor.dtype.itemsize
    slower: float = 1 if itemsize == 2 else 2 if setting.products == "tf32" and itemsize == 4 else 15
    slower = 0.5 if multiplies_bytes(total.body) else slower
    if itemsize == 2:  # cuBLAS goes by the lengths of lines, and gains nothing from padding
        odd_operand = any(is_misaligned(f) or _has_odd_lines(f.offset, bucket) for f in nest.fetches if len(f.free) > 1)
        slower *= _ODD_OPERAND if odd_operand else _ODD_RESULT if _has_odd_lines(nest.stores[0].offset, bucket) else 1
    flops = 2 * bucket.volume((*total.free, total.axis))
    busy = max(flops * slower / target.matrix_flops_per_us, memory_us) / _SHARE_OF_PEAK
    return Choice(LIBRARY, {}, 2 * LAUNCH_US + 2 * MEMORY_LATENCY_US + busy)
