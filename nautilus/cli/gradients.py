"""A traced call's backward pass: how it is fed from the forward pass, and the autograd function that joins the two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch.utils._pytree import tree_leaves

from nautilus.cli.spec import upstream
from nautilus.codegen.text import indented, tuple_of
from nautilus.errors import NautilusError
from nautilus.frontend import Returned, Traced
from nautilus.ir.algebra import Program
from nautilus.ir.evaluate import Memory
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import contiguous_strides


def count_results(traced: Traced) -> int:
    """How many of the forward program's outputs, from the first on, the function returns."""
    positions = {leaf.position for leaf in tree_leaves(traced.result) if isinstance(leaf, Returned)}
    others = len(traced.programs[0].outputs) > len(positions) and not traced.backward
    if others or positions != set(range(len(positions))):
        raise NautilusError(f"{traced.name} changes more than its tensors' values, which a kernel file cannot do")
    return len(positions)


@dataclass(frozen=True)
class Gradients:
    """`backward` takes the forward outputs at `saved`, the gradients of those at `floating`, and its `constants`.

    Those are places among the inputs of `forward`. It gives a gradient, or None, for each input of `forward`.
    """

    forward: Program
    backward: Program
    results: int
    saved: tuple[int, ...]
    floating: tuple[int, ...]
    constants: tuple[int, ...]

    @classmethod
    def of(cls, traced: Traced) -> Self:
        if not traced.backward:
            raise NautilusError(f"--backward: no result of {traced.name} has a gradient")
        forward, backward, results = traced.programs[0], traced.backward[0], count_results(traced)
        outputs = forward.outputs
        saved = sorted(range(results, len(outputs)), key=lambda at: isinstance(outputs[at], Tensor))  # sizes first
        floating = [at for at, v in enumerate(outputs[:results]) if isinstance(v, Tensor) and v.dtype.is_floating_point]

        def kinds(program: Program, values: Sequence[object]) -> list[object]:
            typical = program.bucket.typical
            return [isinstance(v, Tensor) and (v.dtype, *map(typical, v.shape)) for v in values]

        rest = backward.inputs[len(saved) + len(floating) :]
        constants = [forward.inputs.index(formal) for formal in rest if formal in forward.inputs]
        given = [*(outputs[at] for at in (*saved, *floating)), *(forward.inputs[at] for at in constants)]
        if kinds(forward, given) != kinds(backward, backward.inputs):
            raise NautilusError(
                f"--backward needs each floating result of {traced.name} to be a new tensor that has a gradient"
            )
        return cls(forward, backward, results, tuple(saved), tuple(floating), tuple(constants))

    def arguments(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """For `backward`, from a call of `forward` and made-up gradients."""
        saved, constants = [outputs[at] for at in self.saved], [inputs[at] for at in self.constants]
        gradients = [upstream(outputs[at]) for at in self.floating]
        memory = Memory(self.backward.inputs, [*saved, *gradients, *constants])
        return [
            *saved,
            *(memory.allocate(f).copy_(g) for f, g in zip(self._tangents, gradients, strict=True)),
            *constants,
        ]

    @property
    def _tangents(self) -> list[Tensor]:
        formals = self.backward.inputs[len(self.saved) :][: len(self.floating)]
        return [formal for formal in formals if isinstance(formal, Tensor)]

    def has_gradient(self, place: int) -> bool:
        return place < len(self.backward.outputs) and self.backward.outputs[place] is not None

    def source(self, name: str, forward: str, backward: str) -> str:
        """A `torch.autograd.Function`, given the names of the functions that run the two programs."""
        inputs = ", ".join(f"a{n}" for n in range(len(self.forward.inputs)))
        gradients = ", ".join(f"gradient{n}" for n in range(self.results))
        methods = [
            *("@staticmethod", f"def forward(ctx, {inputs}):", *indented(self._forward(f"{forward}({inputs})")), ""),
            *("@staticmethod", f"def backward(ctx, {gradients}):", *indented(self._backward(backward))),
        ]
        return "\n".join(map(str.rstrip, [f"class {name}(torch.autograd.Function):", *indented(methods)]))

    def _forward(self, call: str) -> Iterator[str]:
        tensors = [at for at in self.saved if isinstance(self.forward.outputs[at], Tensor)]
        yield f"outputs = {call}"
        yield f"ctx.sizes = {tuple_of(f'outputs[{at}]' for at in self.saved if at not in tensors)}"
        if self.constants:
            yield f"ctx.constants = {tuple_of(f'a{at}' for at in self.constants)}"
        yield f"ctx.save_for_backward({', '.join(f'outputs[{at}]' for at in tensors)})"
        yield f"return outputs[:{self.results}]"

    def _backward(self, function: str) -> Iterator[str]:
        given = ["*ctx.sizes", "*ctx.saved_tensors"]
        for at, formal in zip(self.floating, self._tangents, strict=True):
            given.append(f"gradient{at}" + ".contiguous()" * (formal.strides == contiguous_strides(formal.shape)))
        given += ["*ctx.constants"] * bool(self.constants)
        yield "if torch.is_grad_enabled():"
        yield '    raise RuntimeError("these kernels have no second derivative")'
        constants = len(self.forward.inputs) - len(self.backward.outputs)
        yield f"return {function}({', '.join(given)})" + f" + {(None,) * constants}" * bool(constants)
