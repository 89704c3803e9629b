"""Handing a user's function to Dynamo, and handing back the errors that the user expects."""

import sys
import warnings
from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import exc

from nautilus.errors import InternalError, NautilusError

LONGEST_SUMMARY = 400
_entries = count()


def through_dynamo(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    dynamic: bool | None,
    strict: bool,
    falls_back: bool = True,
) -> Callable[..., Any]:
    """If it `falls_back` and is not `strict`, a call that cannot be captured runs in PyTorch with a warning."""
    compiled = torch.compile(_own_frame(function), backend=backend, dynamic=dynamic, fullgraph=strict)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except exc.BackendCompilerFailed as error:
            cause = error.inner_exception
            if isinstance(cause, NautilusError):
                raise cause from None
            failure: Exception = cause
        except exc.FailOnRecompileLimitHit as error:
            raise NautilusError(recompile_limit_message()) from error
        except exc.TorchDynamoException as error:
            failure = error
        # If the call itself is at fault, eager raises what the user would have seen without us.
        summary = " ".join(str(failure).split("\n  Hint:")[0].strip().split("\n\n")[0].split())[:LONGEST_SUMMARY]
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            error.add_note(f"Nautilus ran the call in PyTorch because it could not be captured: {summary}")
            raise
        if strict or not falls_back:
            kind = NautilusError if isinstance(failure, exc.TorchDynamoException) else InternalError
            raise kind(f"the call cannot be captured{' as one graph' if strict else ''}: {summary}") from failure
        warnings.warn(f"Nautilus could not capture the call, which ran in PyTorch: {summary}", stacklevel=2)
        return result

    return call


def recompile_limit_message() -> str:
    return (
        f"the function has been compiled {torch._dynamo.config.recompile_limit} times, which is Dynamo's limit, so "
        "a call that needs another compilation cannot use Nautilus. TORCH_LOGS=recompiles shows what keeps changing, "
        "and torch._dynamo.config.recompile_limit raises the limit"
    )


def _own_frame(entry_callee: Callable[..., Any]) -> Callable[..., Any]:
    """A caller of the function with a code object and a name of its own.

    Dynamo counts compilations by code object and remembers changing sizes by name. Two compilations of one function
    should share neither. `nautilus.frontend.sources` knows these variables by name.
    """

    def entry(*entry_args: Any, **entry_kwargs: Any) -> Any:
        return entry_callee(*entry_args, **entry_kwargs)

    code = entry.__code__.replace(co_name=f"nautilus_entry_{next(_entries)}")
    # Dynamo 2.11 looks for a callee's globals in the module of their `__name__`, unless they are also the caller's.
    # Those of a function from `exec` or `runpy` are not there.
    scope = getattr(getattr(entry_callee, "forward", entry_callee), "__globals__", {})
    if not scope or scope is getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None):
        scope = {"__name__": __name__, "__builtins__": __builtins__}
    return FunctionType(code, scope, closure=entry.__closure__)
