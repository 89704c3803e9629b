"""Building a kernel with NVRTC, which needs no GPU."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

from triton import knobs

from nautilus.codegen.interface import KernelCode, Resources
from nautilus.errors import Unsupported
from nautilus.ir.sizes import Bucket
from nautilus.ir.target import Target
from nautilus.source import execute


@dataclass(frozen=True)
class _Job:
    source: str
    name: str
    target: Target
    listings: bool

    def __call__(self) -> Resources:
        module = execute(self.source)
        kernel = getattr(module, self.name)
        if self.target.capability != (9, 0):
            raise Unsupported(f"the CUDA generator serves sm_90a, not {self.target.name}")
        if kernel.shared_bytes > self.target.shared_bytes:
            limit = f"{self.target.name} has {self.target.shared_bytes}"
            raise Unsupported(f"{self.name} needs {kernel.shared_bytes} bytes of shared memory, and {limit}")
        try:
            binary, log = module._compiled(kernel.source)
        except RuntimeError as error:
            raise Unsupported(f"NVRTC cannot build {self.name}: {str(error).strip()[:500]}") from error
        registers, spilled = (
            int(re.findall(p, log)[0]) for p in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
        )
        # Warps that ask for more registers than the block was given would wait for ever.
        if (
            re.search(r"take_registers<\d", kernel.source)
            and registers != self.target.registers // kernel.threads // 8 * 8
        ):
            raise Unsupported(f"{self.name} starts with {registers} registers, too few to share out")
        listings = {"log": log, "sass": _disassembled(binary)} if self.listings else {}
        return Resources(registers, spilled, kernel.shared_bytes, listings)


def _disassembled(binary: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def build_job(code: KernelCode, bucket: Bucket, target: Target, listings: bool) -> _Job:
    return _Job(code.support.module([code.source]), code.name, target, listings)
