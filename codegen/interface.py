"""What a generator hands to the host code and to the tuner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from nautilus.codegen.support import Support
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket, Size
from nautilus.ir.target import Target
from nautilus.ir.tile import Kernel


@dataclass(frozen=True)
class Descriptor:
    """A view of `tensor` for the copy engine, which moves one `box` at a time and reads zeros beyond `shape`."""

    tensor: Tensor
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]


# A tensor is passed by address, or by value if it is `on_host`.
Parameter: TypeAlias = Tensor | Descriptor | Size


@dataclass(frozen=True)
class KernelCode:
    """Python `source` that defines `name(device, blocks, *arguments)`, which launches on the current stream.

    Kernels of equal `name` are equal. `describe` names the function of (tensor, shape, strides, box) that makes the
    argument for a Descriptor, from a tensor that is aligned to 16 bytes. `support` defines every other global name.
    """

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    describe: str
    support: Support
    aligned: frozenset[Tensor] = frozenset()  # what is passed by address, and must be aligned to 16 bytes too


@dataclass(frozen=True)
class Resources:
    """What a built kernel takes: registers and spilled bytes for each thread, and shared memory for each block."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    listings: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # "ttgir", "ptx", "sass"


class Generator(Protocol):
    """A back end. Its package has these two functions."""

    def generate(self, kernel: Kernel, bucket: Bucket) -> KernelCode: ...

    def build_job(
        self, code: KernelCode, bucket: Bucket, target: Target, listings: bool
    ) -> Callable[[], Resources]: ...
