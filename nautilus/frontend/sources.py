"""Where the inputs of Dynamo's graph come from, in the user's terms."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

_HIDDEN_DICTIONARY = re.compile(r"\._(?:modules|parameters|buffers)\['([^']+)'\]")
_ROOT = re.compile(r"L\['(\w+)'\](\[\d+\]|\['\w+'\])?")


@dataclass(frozen=True)
class Callee:
    """The function or module that the user compiled, as far as names go."""

    name: str
    parameters: tuple[str, ...] = ()  # the positional ones

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Callee":
        name = getattr(function, "__name__", type(function).__name__).replace("<lambda>", "function")
        try:
            signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        except (TypeError, ValueError):  # many built-in functions have none
            return cls(name)
        positional = (p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return cls(name, tuple(positional))

    def parameter(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else f"arg{position}"


def source_of(placeholder: fx.Node) -> Any:
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def holds_float(placeholder: fx.Node) -> bool:
    """Whether Dynamo passes a Python float here, as a tensor with no dimensions."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def expression(placeholder: fx.Node, callee: Callee) -> str:
    """The input as the user would write it: `q`, `q.size()[1]`, `pair[0]`, `self.layers.0.weight`."""
    source = source_of(placeholder)
    if source is None:
        return placeholder.name

    def root(match: re.Match[str]) -> str:
        variable, item = match[1], match[2] or ""
        if variable == "entry_args" and item:
            return callee.parameter(int(item[1:-1]))
        if variable == "entry_kwargs" and item:
            return item[2:-2]
        return ("self" if variable == "entry_callee" else variable) + item

    return _HIDDEN_DICTIONARY.sub(r".\1", _ROOT.sub(root, source.name))


def short_name(placeholder: fx.Node, callee: Callee) -> str:
    text = re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r"_\1\2", expression(placeholder, callee))
    return re.sub(r"^self\.|G\['__import\w+'\]|\bG\[|__\w+__|cell_contents", "", text)
