"""Expressions and algebra as text."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import torch

from nautilus.ir.algebra import Call, Definition, Program, Step, Update
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Load, Map, Reduce, Series, Tensor, in_order, walk
from nautilus.ir.ops import OPERATORS
from nautilus.ir.tile import Across, Best, Collapse, Dot, First, Inside, Running, Var

SHORT_TYPES = {
    torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.bool: "bool",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8", torch.uint8: "u8",
}  # fmt: skip
_BINDING = {"*": 5, "/": 5, "//": 5, "%": 5, "+": 4, "-": 4, "<<": 3, ">>": 3}


def short_type(dtype: torch.dtype) -> str:
    return SHORT_TYPES.get(dtype, str(dtype).removeprefix("torch."))


def show_type(tensor: Tensor) -> str:
    dense = Tensor.dense(tensor.name, tensor.shape, tensor.dtype).strides == tensor.strides
    layout = " on host" if tensor.on_host else "" if dense else f" by ({_listed(tensor.strides)})"
    return f"{short_type(tensor.dtype)}[{_listed(tensor.shape)}]{layout}"


def show(expr: Expr, names: Mapping[Expr, str] | None = None) -> str:
    """One line. An operand that is in `names` is shown by that name."""
    names = names or {}

    def operand(node: Expr, binding: int = 0) -> str:
        if node in names:
            return names[node]
        infix = OPERATORS[node.op].infix if isinstance(node, Map) else None
        loose = infix is not None and _BINDING.get(infix, 1) < binding
        return f"({show(node, names)})" if loose else show(node, names)

    return _node(expr, operand)


def _node(expr: Expr, operand: Callable[..., str]) -> str:
    if isinstance(expr, Map) and (infix := OPERATORS[expr.op].infix):
        binding = _BINDING.get(infix, 2)
        return f"{operand(expr.args[0], binding)} {infix} {operand(expr.args[1], binding + 1)}"
    args = [operand(arg) for arg in expr.args]
    match expr:
        case Const():
            return str(expr.value) if isinstance(expr.value, int | float) or expr.value.is_Atom else f"({expr.value})"
        case Axis() | Var():
            return expr.name
        case Load():
            return f"{expr.tensor.name}[{_listed(args)}]"
        case Fetch():
            return f"{expr.tensor.name}[@{args[0]}{'' if args[1] == 'True' else f' if {args[1]}'}]"
        case Map(op="cast"):
            return f"{short_type(expr.dtype)}({args[0]})"
        case Map(op="bitcast"):
            return f"bitcast({args[0]}, {short_type(expr.dtype)})"
        case Map():
            return f"{expr.op}({_listed(args)})"
        case Reduce():
            operands = f", {short_type(expr.operands)}" if expr.operands else ""
            return f"{expr.op}[{expr.axis.name}<{expr.axis.size}{operands}]({args[0]})"
        case Series():
            return f"{expr.op}[{expr.axis.name}<{expr.axis.size} at {args[0]}]({_listed(args[1:])})"
        case Running():
            return f"running_{expr.op}[{args[0]}]({_listed(args[1:])})"
        case Best():
            return f"best[{expr.axis.name} into {expr.rank.name}]({_listed(args)})"
        case Inside():
            return f"inside({expr.axis.name})"
        case First():
            return f"first({expr.axis.name})"
        case Collapse():
            return f"{expr.op}[{expr.axis.name}]({args[0]})"
        case Across():
            return f"{expr.op}[team]({args[0]})"
        case Dot():
            return f"dot[{expr.axis.name}]({_listed(args)})"
    raise TypeError(type(expr))


def show_shared(equations: Iterable[tuple[str, Expr]]) -> list[str]:
    """Lines `left = right`, after a line for each term that is used twice, so that the text stays linear in size."""
    equations = list(equations)
    nodes = list(walk(*(right for _, right in equations)))
    uses = Counter(arg for node in nodes for arg in node.args) + Counter(right for _, right in equations)
    names: dict[Expr, str] = {}
    lines = []
    for node in nodes:
        if uses[node] > 1 and node.args and len(text := show(node, names)) > 40:
            names[node] = f"t{len(names)}({_listed(axis.name for axis in in_order(node.free))})"
            lines.append(f"{names[node]} = {text}")
    return lines + [f"{left} = {names.get(right) or show(right, names)}" for left, right in equations]


def show_step(step: Step) -> list[str]:
    if isinstance(step, Definition):
        return show_shared([(f"{step.tensor.name}[{_listed(step.axes)}]: {show_type(step.tensor)}", step.body)])
    if isinstance(step, Update):
        over = _listed(f"{axis.name}<{axis.size}" for axis in step.axes)
        return show_shared([(f"for {over} if {step.mask}: {step.tensor.name}[{_listed(step.index)}]", step.body)])
    if isinstance(step, Call):
        results = _listed(result.name if result else "_" for result in step.results)
        function = step.function if isinstance(step.function, str) else step.function.name
        return [f"{results} = {function}({_listed(tensor.name for tensor in step.reads)})"]
    return [f"{step.tensor.name}: {show_type(step.tensor)} = view({step.base.name}, from {step.offset})"]


def show_program(program: Program) -> str:
    inputs = (f"{v.name}: {show_type(v)}" if isinstance(v, Tensor) else v.name for v in program.inputs)
    lines = [line for step in program.steps for line in show_step(step)]
    lines.append(f"return {_listed(getattr(value, 'name', value) for value in program.outputs)}")
    return "\n    ".join([f"def {program.name}({_listed(inputs)}):", *lines])


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
