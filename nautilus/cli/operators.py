"""What lets `torch.compile` keep a kernel file's launches in its graph: a custom operator around each."""

import re
from collections.abc import Collection, Iterator, Sequence

import sympy
from torch.utils._pytree import tree_leaves

from nautilus.codegen.liveness import owners
from nautilus.codegen.text import call_lines, float_literal, indented, size_source, tuple_of
from nautilus.ir.algebra import Call, Opaque
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Size
from nautilus.ir.tile import Launch, TileProgram

_SEPARATE = '''def _separate(tensor, span):
    """An operator's results may not share memory with anything."""
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())'''


class Operator:
    """Source for `entry`, which does as `program` does.

    The user sees the first `results` of its outputs. `integers` has the inputs that are known to be integers.
    """

    def __init__(self, program: TileProgram, results: int, integers: Collection[object]) -> None:
        self._integers = integers
        self._program, self._results, self._owner = program, results, owners(program)
        self._names = {value: f"a{n}" for n, value in enumerate(program.inputs)}
        self._parameters = ", ".join(self._names.values())
        self._made = list(dict.fromkeys(v for v in program.outputs if isinstance(v, Tensor) and v not in self._names))
        memories = [self._owner.get(tensor, tensor) for tensor in self._made]
        self._shared = [t for n, t in enumerate(self._made) if memories[n] in (*program.inputs, *memories[:n])]
        self.entry = f"_{program.name}"

    def parts(self, unique: str) -> Iterator[str]:
        launch = self._program.name
        if not self._possible():
            yield f"{self.entry} = torch.compiler.disable({launch})"
            return
        operator = f"{self.entry}_operator"
        yield from [_SEPARATE] * bool(self._shared)
        yield self._definition(operator, f"nautilus_kernels::{launch}_{unique}")
        yield f"@{operator}.register_fake\ndef _({self._parameters}):\n    return {_returned(self._fakes())}"
        body = [
            "if not torch.compiler.is_compiling():",
            f"    return {launch}({self._parameters})",
            f"made = {operator}({self._parameters})",
            f"return {tuple_of(map(self._output, self._program.outputs))}",
        ]
        yield "\n".join([f"def {self.entry}({self._parameters}):", *indented(body)])

    def _possible(self) -> bool:
        """Only a graph break can hand the user two results that overlap, or a size that depends on data."""
        program = self._program
        sizes = [*program.outputs, *(size for tensor in self._made for size in (*tensor.shape, *tensor.strides))]
        return (
            not any(tensor in program.outputs[: self._results] for tensor in self._shared)
            and all(v in self._integers for v in (*program.inputs, *program.outputs) if isinstance(v, Opaque))
            and all(size.free_symbols <= self._names.keys() for size in sizes if isinstance(size, sympy.Expr))
        )

    def _definition(self, name: str, qualified: str) -> str:
        steps = self._program.steps
        writes = [tensor for step in steps if isinstance(step, Launch) for tensor in step.writes]
        writes += [tensor for step in steps if isinstance(step, Call) for tensor in _changed(step)]
        written = {self._owner.get(tensor, tensor) for tensor in writes}
        types = [
            f"Tensor({name}!) {name}" if v in written else f"{'Tensor' if isinstance(v, Tensor) else 'SymInt'} {name}"
            for v, name in self._names.items()
        ]
        schema = f"({', '.join(types)}) -> ({', '.join(['Tensor'] * len(self._made))})"
        changed = [name for value, name in self._names.items() if value in written]
        picked = [(tensor, f"outputs[{self._program.outputs.index(tensor)}]") for tensor in self._made]
        returned = [f"_separate({text}, {self._size(t.span)})" if t in self._shared else text for t, text in picked]
        settings = [repr(qualified), f"mutates_args={changed}", f"schema={schema!r}"]
        body = [f"outputs = {self._program.name}({self._parameters})", f"return {_returned(returned)}"]
        head = [*call_lines("@torch.library.custom_op", settings), f"def {name}({self._parameters}):"]
        return "\n".join([*head, *indented(body)])

    def _fakes(self) -> list[str]:
        placed = (name for value, name in self._names.items() if isinstance(value, Tensor) and not value.on_host)
        device = next((f"{name}.device" for name in placed), '"cuda"')

        def like(tensor: Tensor) -> str:
            layout = ", ".join(tuple_of(map(self._size, part)) for part in (tensor.shape, tensor.strides))
            return f"torch.empty_strided({layout}, dtype={tensor.dtype}, device={'None' if tensor.on_host else device})"

        return list(map(like, self._made))

    def _output(self, value: object) -> str:
        if isinstance(value, Opaque):
            return self._names[value]
        if isinstance(value, Tensor):
            return self._names.get(value) or "made" + f"[{self._made.index(value)}]" * (len(self._made) > 1)
        if isinstance(value, float):
            return float_literal(value)
        return "None" if value is None else self._size(value)

    def _size(self, size: Size) -> str:
        return size_source(size, self._names.__getitem__)


def _returned(values: Sequence[str]) -> str:
    return ", ".join(values) or "None"


def _changed(call: Call) -> Sequence[Tensor]:
    """An ATen operator changes an argument if its name ends in `_`, or it has `out`. Any other may."""
    pure = re.fullmatch(r"torch\.ops\.aten\.\w*[^_]\.\w+", str(call.function)) and "out" not in call.kwargs
    if call.reason is None:
        return [leaf for leaf in tree_leaves(call.kwargs) if isinstance(leaf, Tensor)]
    return [] if pure else call.reads
