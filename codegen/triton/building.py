"""Building a kernel with no GPU, by the very steps that Triton takes at a launch, so that both have one cache key."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from nautilus.codegen.interface import Descriptor, KernelCode, Parameter, Resources
from nautilus.errors import Unsupported
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.target import Target
from nautilus.source import TRITON_LOCK, execute

_TENSOR_MEMORY_COLUMNS = 512
# A product left running with its left operand in registers, and after which the loop ends before all are awaited.
_UNAWAITED = re.compile(r"warp_group_dot .*isAsync = true.*\} : tensor<(?s:(?!pendings = 0 ).)*?scf\.yield")
# For lines of 32 or 64 bytes, ptxas 12.8 may add the low word of an operand's descriptor to its high word.
_NARROW_OPERAND = re.compile(r"swizzlingByteWidth = (?:32|64)\b")
_HIGH_WORD = re.compile(r"UIADD3\.X UR\d+, (UR\d+), -0x[37]fff[c-f][0-9a-f]{3},")


@dataclass(frozen=True)
class _Memory:
    """Stands for an aligned tensor, or with a `box` for a descriptor of one."""

    dtype: torch.dtype
    box: tuple[int, ...] = ()

    def argument(self) -> Any:
        tensor = torch.empty(16, dtype=self.dtype, device="cpu")
        rank = len(self.box)
        return TensorDescriptor(tensor, [1] * rank, [16] * (rank - 1) + [1], list(self.box)) if rank else tensor


@dataclass(frozen=True)
class _Tools:
    """Those in the key under which the launching process looks for a binary. Inductor changes them as it compiles.

    Triton remembers the first version of ptxas that it saw, so `version` may not be that of `ptxas`.
    """

    ptxas: str
    libdevice: str | None
    version: str

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with knobs.nvidia.scope(), mock.patch.object(CUDABackend, "hash", lambda _: self.version):
            knobs.nvidia.ptxas, knobs.nvidia.libdevice_path = self.ptxas, self.libdevice
            yield


def _gpu(target: Target) -> GPUTarget:
    major, minor = target.capability
    return GPUTarget("cuda", 10 * major + minor, 32)


@dataclass(frozen=True)
class _Job:
    source: str
    name: str
    arguments: tuple[_Memory | int, ...]
    target: Target
    listings: bool
    tools: _Tools

    def __call__(self) -> Resources:
        try:
            with TRITON_LOCK, self.tools.in_use():
                binary = self._compile()
        except Exception as error:  # Triton's passes raise many kinds
            cause = error
            while isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            reason = str(cause).strip().rpartition("\n")[2]
            raise Unsupported(f"Triton cannot build {self.name} for {self.target.name}: {reason}") from error
        shared, limit = binary.metadata.shared, self.target.shared_bytes
        if shared > limit:
            raise Unsupported(f"{self.name} needs {shared} bytes of shared memory, and {self.target.name} has {limit}")
        if (getattr(binary.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            raise Unsupported(f"{self.name} needs more tensor memory than {self.target.name} has")
        return self._resources(binary)

    def _compile(self) -> Any:
        launcher = getattr(execute(self.source), self.name)
        kernel = launcher.kernel
        gpu = _gpu(self.target)
        backend = make_backend(gpu)
        settings = launcher.options | {
            "debug": launcher.options.get("debug") or knobs.runtime.debug,
            "instrumentation_mode": knobs.compilation.instrumentation_mode,
        }
        arguments = [arg.argument() if isinstance(arg, _Memory) else arg for arg in self.arguments]
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **settings)
        options, *specialisation = kernel._pack_args(backend, settings, *bound)
        return triton.compile(ASTSource(kernel, *specialisation), target=gpu, options=vars(options))

    def _resources(self, binary: Any) -> Resources:
        cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))

        def dump(what: str) -> str:
            command = [knobs.nvidia.cuobjdump.path, what, cubin]
            tools = {"NVDISASM_PATH": knobs.nvidia.nvdisasm.path.rpartition("/")[0]} if what == "-sass" else None
            return subprocess.run(command, capture_output=True, text=True, check=True, env=tools).stdout

        usage = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK):(\d+)", dump("-res-usage"))}
        # The stack also holds arrays that the code declares, such as that of the slow path of a sine.
        arrays = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", binary.asm["ptx"]))
        ttgir = binary.asm["ttgir"]
        if _UNAWAITED.search(ttgir):
            raise Unsupported(f"{self.name} would overwrite the registers of a product that is still running")
        if "warp_group_dot" in ttgir and _NARROW_OPERAND.search(ttgir) and _has_broken_descriptor(dump("-sass")):
            raise Unsupported(f"ptxas miscompiles a narrow operand of {self.name}")
        listings = {}
        if self.listings:
            listings = {"ttgir": ttgir, "ptx": binary.asm["ptx"], "sass": dump("-sass")}
        return Resources(usage["REG"], max(usage["STACK"] - arrays, 0), binary.metadata.shared, listings)


def _has_broken_descriptor(sass: str) -> bool:
    """Whether the register that stands for the high word of an address was last given anything but 0."""
    for use in _HIGH_WORD.finditer(sass):
        writes = re.findall(rf"\b([A-Z][\w.]*) {use[1]}, (.*?) ?;", sass[: use.start()])
        if writes[-1:] != [("UMOV", "URZ")]:
            return True
    return False


def build_job(code: KernelCode, bucket: Bucket, target: Target, listings: bool) -> _Job:
    def stand_in(parameter: Parameter) -> _Memory | int:
        if isinstance(parameter, Descriptor):
            return _Memory(parameter.tensor.dtype, parameter.box)
        if isinstance(parameter, Tensor):
            return 0 if parameter.on_host else _Memory(parameter.dtype)
        return bucket.typical(parameter)

    source, arguments = code.support.module([code.source]), tuple(map(stand_in, code.parameters))
    tools = _Tools(knobs.nvidia.ptxas.path, knobs.nvidia.libdevice_path, make_backend(_gpu(target)).hash())
    return _Job(source, code.name, arguments, target, listings, tools)
