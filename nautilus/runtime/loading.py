"""From the source of a generated module to its function."""

from collections.abc import Callable
from typing import Any

from nautilus.source import execute


def load(source: str, name: str, interpret: bool = False) -> Callable[..., Any]:
    """The function `name` of `source`. If `interpret`, its kernels run on CPU tensors in Triton's interpreter."""
    namespace = vars(execute(source))
    if interpret:
        from nautilus.runtime.interpreter import interpret_kernels  # slow to import, and rarely wanted

        interpret_kernels(namespace)
    # A function whose name the module needs for something else, such as `range`, is served by `__getattr__`.
    function: Callable[..., Any] = namespace["__getattr__"](name) if "__getattr__" in namespace else namespace[name]
    return function
