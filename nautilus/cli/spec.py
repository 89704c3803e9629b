"""Spec files: a function or a `Model` class, with its inputs."""

import copy
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nautilus.cli.inputs import InputType
from nautilus.cli.problems import UserCodeFailed
from nautilus.codegen.text import identifier
from nautilus.errors import NautilusError
from nautilus.frontend import Traced, trace
from nautilus.ir.algebra import Call, Program
from nautilus.ir.sizes import power_of_two_above
from nautilus.tuning.store import digest
from nautilus.tuning.tensors import memory_of

_HELPERS = ("get_inputs", "get_init_inputs", "main")
_SIZED = ("rand", "randn", "randint", "randperm", "arange", "empty", "zeros", "ones", "full", "eye", "normal")


@contextmanager
def users_code(path: Path) -> Iterator[None]:
    """Whatever is raised inside is shown with the frames from the user's file on, and none of ours."""
    try:
        yield
    except NautilusError:
        raise
    except (Exception, SystemExit) as error:
        shown = traceback.TracebackException.from_exception(error)
        theirs = [n for n, frame in enumerate(shown.stack) if frame.filename == str(path)]
        shown.stack[:] = shown.stack[theirs[0] : theirs[-1] + 1] if theirs else []
        raise UserCodeFailed("".join(shown.format()).rstrip()) from error


def split_address(address: str) -> tuple[Path, str | None]:
    """`FILE[:FUNCTION]`. A file's own name may hold a colon."""
    file, colon, name = address.rpartition(":")
    path, function = (Path(file), name) if colon and not Path(address).exists() else (Path(address), None)
    if not path.is_file():
        raise NautilusError(f"{str(path)!r} is a folder, not a file" if path.is_dir() else f"no file {str(path)!r}")
    return path.absolute(), function or None


def import_file(path: Path) -> ModuleType:
    module = ModuleType(f"nautilus_spec_{digest(path)[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # last, so that a neighbour of the file cannot stand in for a library
    source = path.read_bytes()
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise NautilusError(f"{path.name} is saved as UTF-16, which Python cannot read; save it as UTF-8")
    with users_code(path):
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def find_function(module: ModuleType, name: str | None) -> tuple[str, Any]:
    """By name; else the `Model`, the only function that no other one uses, or the one named like the file."""
    path = Path(module.__file__ or "")
    own = {
        key: inspect.unwrap(value)
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__ and key not in _HELPERS
    }
    listed = ", ".join(key for key in own if not key.startswith("_")) or "none"
    if name is not None:
        if not callable(getattr(module, name, None)):
            raise NautilusError(f"{path.name} has no function {name!r}; it has {listed}")
        return name, own.get(name) or getattr(module, name)
    functions = {key: value for key, value in own.items() if inspect.isfunction(value) and not key.startswith("_")}
    users = [value for value in (*own.values(), getattr(module, "get_inputs", None)) if inspect.isfunction(value)]
    used = {word for function in users for word in _global_names(function.__code__) if word != function.__name__}
    outermost = [key for key in functions if key not in used]
    for key in ("Model", *(outermost if len(outermost) == 1 else ()), path.stem):
        if key in own:
            return key, own[key]
    if not own:
        raise NautilusError(f"{path.name} defines no function and no Model")
    raise NautilusError(f"say which function of {path.name} is meant, as in {path.name}:NAME; it has {listed}")


def _global_names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


class _Placing(TorchFunctionMode):
    """Makes tensors on `device`, whichever one the spec names, and with each size replaced as `sizes` says."""

    def __init__(self, device: str, sizes: Mapping[int, int]) -> None:
        super().__init__()
        self._device, self._sizes = device, sizes

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _SIZED:
            args, kwargs = resized((args, kwargs), self._sizes)
        if name in ("cuda", "cpu"):
            return args[0].to(self._device)
        if name == "to":
            args = [self._device if isinstance(arg, str | torch.device) else arg for arg in args]
        if "device" in kwargs or name in _SIZED:
            kwargs["device"] = self._device
        return func(*args, **kwargs)


def resized(tree: Any, sizes: Mapping[int, int]) -> Any:
    return tree_map(lambda leaf: sizes.get(leaf, leaf) if type(leaf) is int else leaf, tree)


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return memory_of(tensor).to(device).as_strided(tensor.shape, tensor.stride())


def upstream(result: torch.Tensor) -> torch.Tensor:
    """A made-up gradient of a result, whose values are the same in every floating type."""
    generator = torch.Generator(result.device).manual_seed(0)
    return torch.randint(-64, 65, result.shape, generator=generator, device=result.device, dtype=result.dtype) / 32


@dataclass(frozen=True)
class Case:
    """Something to call, and its arguments. For a backward pass, `learning` has the leaves that get a gradient."""

    function: Callable[..., Any]
    args: list[Any]
    learning: Sequence[int] | None = None

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """A module's parameters and buffers."""
        if not isinstance(self.function, torch.nn.Module):
            return {}
        kinds = self.function.named_parameters, self.function.named_buffers
        return {name: tensor for named in kinds for name, tensor in named(remove_duplicate=False)}

    def learners(self, args: list[Any]) -> list[torch.Tensor]:
        leaves = tree_leaves(args)
        parameters = (tensor for tensor in self.state.values() if tensor.requires_grad)
        return [*(leaves[place].requires_grad_() for place in self.learning or ()), *parameters]

    def run(self, args: list[Any]) -> Any:
        """Eager's result, and for a backward pass also the gradient of each learner."""
        if self.learning is None:
            return self.function(*args)
        with torch.enable_grad():
            learners, result = self.learners(args), self.function(*args)
        ends = list(dict.fromkeys(leaf for leaf in tree_leaves(result) if getattr(leaf, "requires_grad", False)))
        return result, torch.autograd.grad(ends, learners, list(map(upstream, ends)), allow_unused=True)

    def widened(self) -> "Case":
        wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(wider.get(tensor.dtype, tensor.dtype), copy=True)

        function = self.function
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function)._apply(widen)
        return replace(self, function=function, args=tree_map_only(torch.Tensor, widen, self.args))


@dataclass(frozen=True)
class Spec:
    """`subject` is a function, a module, or a module's class. With no `inputs`, the file's `get_inputs` gives them."""

    path: Path
    name: str
    module: ModuleType
    subject: Any
    inputs: Sequence[InputType]
    backward: bool = False

    @classmethod
    def load(cls, address: str, inputs: Sequence[InputType] = (), backward: bool = False) -> "Spec":
        path, wanted = split_address(address)
        module = import_file(path)
        name, subject = find_function(module, wanted)
        if not inputs and not callable(getattr(module, "get_inputs", None)):
            raise NautilusError(f"{path.name} has no get_inputs(); add one, or describe each argument with --input")
        if isinstance(subject, type) and not issubclass(subject, torch.nn.Module):
            raise NautilusError(f"{name} is neither a function nor a torch.nn.Module")
        return cls(path, identifier(path.stem) if name == "Model" else name, module, subject, inputs, backward)

    def case(self, device: str, sizes: Mapping[int, int] | None = None, subject: Any = None) -> Case:
        """On the meta device nothing is allocated, unless the spec needs the values of its tensors to make them."""
        sizes, made = sizes or {}, None
        with users_code(self.path), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            if device == "meta":
                with suppress(Exception), torch.device("meta"), _Placing("meta", sizes):
                    made = self._make("meta", sizes, subject or self.subject)
            if made is None and device == "cuda":
                made = self._make(device, sizes, subject or self.subject)
            elif made is None:
                with _Placing("cpu", sizes):
                    made = self._make("cpu", sizes, subject or self.subject)
        function, args = made
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).to(device).train(self.backward)
            function = function if self.backward else function.requires_grad_(False)
        try:
            signature_of(function).bind(*args)
        except TypeError as error:
            raise NautilusError(f"{self.name} cannot take {len(args)} inputs: {error}") from None
        moved = tree_map_only(torch.Tensor, lambda tensor: _moved(tensor, device), args)
        case = Case(function, moved, _learning(args) if self.backward else None)
        case.learners(moved)
        return case

    def _make(self, device: str, sizes: Mapping[int, int], subject: Any) -> tuple[Any, list[Any]]:
        if isinstance(subject, type):
            subject = subject(*resized(getattr(self.module, "get_init_inputs", list)(), sizes))
        if self.inputs:
            return subject, [each.draw(device, lambda size: sizes.get(size, size)) for each in self.inputs]
        given = self.module.get_inputs()
        if not isinstance(given, torch.Tensor | list | tuple):
            raise NautilusError(f"get_inputs() must return a list of arguments, not {type(given).__name__}")
        return subject, [given] if isinstance(given, torch.Tensor) else list(given)

    def lifted(self, device: str) -> tuple[Case, Traced]:
        """A case and its trace. Dynamo cannot follow `torch.tensor(..., device="meta")`, so the CPU may stand in."""
        case = self.case(device)
        try:
            return case, self.trace(case)
        except NautilusError as error:
            if device != "meta" or "allow_non_fake_inputs" not in str(error.__cause__):
                raise
        traced = self.trace(case := self.case("cpu"))
        programs, backward = ([_placed_anywhere(p) for p in each] for each in (traced.programs, traced.backward))
        return case, replace(traced, programs=programs, backward=backward)

    def trace(self, case: Case, named_sizes: bool = True) -> Traced:
        """A mistake such as a wrong shape is shown as eager shows it."""
        for each, tensor in zip(self.inputs if named_sizes else (), case.args, strict=False):
            for dim in each.names:
                # With a range, Dynamo refuses a function that would be traced otherwise anywhere within it.
                torch._dynamo.mark_dynamic(tensor, dim, min=2, max=max(power_of_two_above(each.shape[dim]), 3))
        logging.disable(logging.ERROR)  # PyTorch logs a traceback of its own for an error that it then raises
        try:
            return trace(case.function, case.args)
        except Exception as error:
            failure = error
        finally:
            logging.disable(logging.NOTSET)
        self._run_eagerly(case)
        if "ConstraintViolation" in f"{type(failure)}{failure}" or "Constraints violated" in str(failure):
            lines = [line.strip(" -") for line in str(failure).splitlines()]
            raise NautilusError(f"a named size cannot vary freely: {' '.join(lines[1:2])}") from failure
        raise failure

    def _run_eagerly(self, case: Case) -> None:
        with users_code(self.path):
            try:
                case.function(*case.args)
            except RuntimeError as error:
                frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self.path)]
                if frames and re.search(r"meta tensor|register_meta|Meta kernel", str(error)):
                    where = f"{self.path.name}:{frames[-1].lineno}: {frames[-1].line}"
                    raise NautilusError(
                        f"{self.name} is not one graph: it looks at a tensor's values ({where})"
                    ) from None
                raise


def _placed_anywhere(program: Program) -> Program:
    """A call that names the meta device runs wherever the program's inputs lie."""

    def moved(call: Call) -> Call:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (call.args, call.kwargs))
        return replace(call, args=args, kwargs=kwargs)

    return replace(program, steps=tuple(moved(step) if isinstance(step, Call) else step for step in program.steps))


def _learning(args: list[Any]) -> list[int]:
    """The leaves that the spec marks as needing a gradient, or else all floating ones."""
    leaves = enumerate(tree_leaves(args))
    floating = {place: leaf for place, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()}
    return [place for place, leaf in floating.items() if leaf.requires_grad] or list(floating)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        raise NautilusError(f"{function!r} is built in; wrap it in a function of your own") from None
