"""What the nodes of an ATen graph say about themselves."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from nautilus.frontend.composites import note_of
from nautilus.frontend.rules.views import RESHAPES
from nautilus.ir.algebra import Origin

aten = torch.ops.aten
DTYPES = frozenset({
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64,
})  # fmt: skip
_ON_MERIT = (
    aten.convolution,
    aten.convolution_backward,
    aten._scaled_mm,
    aten._assert_async,
    aten._assert_scalar,
    aten.sym_size,
    aten.sym_stride,
    aten.sym_storage_offset,
)
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?:    (.*))?')
_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]


def fake_of(node: fx.Node) -> Any:
    fake = node.meta.get("val", node.meta.get("example_value"))
    if fake is None and node.users and all(user.target is operator.getitem for user in node.users):
        # The operators by which a checkpoint repeats random numbers are known only by their parts.
        parts: dict[Any, Any] = {user.args[1]: fake_of(user) for user in node.users}
        return tuple(parts.get(at) for at in range(max(parts) + 1))
    return fake


def is_effect_token(node: fx.Node) -> bool:
    """An input that only orders calls with side effects. It is traced as a tensor, and passed as None."""
    return type(node.meta.get("desc")).__name__.endswith("TokenAOTInput")


def device_of(graph: fx.Graph) -> torch.device:
    """Where the kernels run: the first device other than the CPU, if there is one."""
    tensors = (leaf for node in graph.nodes for leaf in tree_leaves(fake_of(node)) if isinstance(leaf, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def origin_of(node: fx.Node) -> Origin:
    note = note_of(node)
    name = (note and note.composite) or _operator_name(node.meta.get("original_aten") or node.target)
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((_TORCH_FOLDER, str(Path(__file__).parent)))]
    return Origin(name, "{}:{}: {}".format(*own[-1]).strip() if own else "")


def _operator_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return str(function.overloadpacket)
    return str(getattr(function, "__name__", function))


def tensor_names(graph: fx.Graph) -> dict[fx.Node, str]:
    """The last tensor that an expression of the user's computes takes its name, and the others their operator's."""
    names, last = {}, {}
    for node in graph.nodes:
        names[node] = _operator_name(node.target).rpartition(".")[2].strip("_")
        note = note_of(node)
        view = getattr(node.target, "is_view", False) or node.target in (*RESHAPES, operator.getitem)
        forward = node.meta.get("partitioner_tag") not in ("is_backward", "must_be_in_backward")
        if note and node.op == "call_function" and forward and not view:
            last[note.name] = node
    return names | {node: re.sub(r"_\d+$", "", name) for name, node in last.items()}


def plain(argument: Any, value_of: Callable[[fx.Node], Any]) -> Any:
    """Arguments in Python's own containers, with `value_of` each node."""
    if isinstance(argument, fx.Node):
        return value_of(argument)
    if isinstance(argument, Mapping):
        return {key: plain(value, value_of) for key, value in argument.items()}
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(plain(item, value_of) for item in argument)
    return argument


def by_schema(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument of an ATen operator, in the order of its schema."""
    rest = function._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(formal.name, formal.default_value) for formal in rest)]


def dotted_name(function: Any) -> str | None:
    """The name under which generated code finds a function, if it has one."""
    if isinstance(function, torch._ops.OpOverload):
        return f"torch.ops.{function}"
    name = getattr(function, "__name__", "")
    for module in ("operator", "math", "torch"):
        if getattr(__import__(module), name, None) is function:
            return f"{module}.{name}"
    return None


def reason_to_call(node: fx.Node, refusal: str) -> str | None:
    """Why a node stays a PyTorch call, or None if that is where it belongs."""
    function = node.target
    if getattr(function, "overloadpacket", None) in _ON_MERIT or not any(
        map(_has_tensors, (node, *node.all_input_nodes))
    ):
        return None
    if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
        return "random numbers come from PyTorch's generator"
    return refusal


def _has_tensors(node: fx.Node) -> bool:
    return bool(_storages(node))


def shares_memory(node: fx.Node) -> bool:
    """Whether a result of the node lies in the memory of an argument."""
    return any(_storages(node) & _storages(argument) for argument in node.all_input_nodes)


def _storages(node: fx.Node) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(fake_of(node)) if isinstance(leaf, torch.Tensor))
    return {x.untyped_storage()._cdata if x.layout == torch.strided else id(x) for x in tensors}
