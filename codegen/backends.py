"""Each kernel goes to the generator that it names."""

from collections.abc import Callable

from nautilus.codegen import cuda, triton
from nautilus.codegen.interface import Generator, KernelCode, Resources
from nautilus.errors import Unsupported
from nautilus.ir.sizes import Bucket
from nautilus.ir.target import Target
from nautilus.ir.tile import Kernel

_GENERATORS: dict[str, Generator] = {"triton": triton, "cuda": cuda}


def _generator(kernel: Kernel) -> Generator:
    if kernel.backend not in _GENERATORS:
        raise Unsupported(f"there is no generator for the back end {kernel.backend!r}")
    return _GENERATORS[kernel.backend]


def generate(kernel: Kernel, bucket: Bucket) -> KernelCode:
    return _generator(kernel).generate(kernel, bucket)


def kernel_source(kernel: Kernel, bucket: Bucket) -> str:
    """The kernel as it appears in a module."""
    return generate(kernel, bucket).source


def kernel_name(kernel: Kernel, bucket: Bucket) -> str:
    """The kernel's name in a module and in a profiler."""
    return generate(kernel, bucket).name


def build_job(kernel: Kernel, bucket: Bucket, target: Target, listings: bool = False) -> Callable[[], Resources]:
    """`build`, as a picklable callable for another process."""
    return _generator(kernel).build_job(generate(kernel, bucket), bucket, target, listings)


def build(kernel: Kernel, bucket: Bucket, target: Target, listings: bool = False) -> Resources:
    """Build with no GPU, leaving in the disk cache the binary that a launch at the bucket's typical sizes wants.

    Raises Unsupported if the kernel cannot be built, or does not fit the target. `listings` asks for the assembly.
    """
    return build_job(kernel, bucket, target, listings)()
