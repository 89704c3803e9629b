"""Runs a generated module on the CPU: its CUDA C++ on emulated hardware, and its Triton in the interpreter."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from nautilus import codegen, runtime
from nautilus.codegen.cuda.scalars import header
from nautilus.errors import Unsupported
from nautilus.schedules.targets import DEFAULT

PROCESSORS = 2
HARDWARE = Path(__file__).with_name("emulated_hardware.h").read_text()


class TensorMap(ctypes.Structure):
    _fields_ = [
        ("base", ctypes.c_void_p),
        ("width", ctypes.c_int64),
        *((name, ctypes.c_int64 * 5) for name in ("shape", "strides", "box")),
    ]


def _tensor_map(tensor, shape, strides, box):
    parts = ((ctypes.c_int64 * 5)(*[*reversed(part), 1, 1, 1][:5]) for part in (shape, strides, box))
    return TensorMap(tensor.data_ptr(), tensor.element_size(), *parts)


def _emulated_product(match):
    name, kind, columns, left, right = match.groups()
    operands = ", ".join(f"const u32& a{n}" for n in range(4)) if left == "r" else "u64 a"
    passed = "{&a0, &a1, &a2, &a3}, 0" if left == "r" else "{}, a"
    flags = ", ".join(str(int(flag)) for flag in (left == "t", right == "t"))
    return (
        f"void {name}(float* x, float* y, {operands}, u64 b, int add) "
        f"{{ product_({columns}, {kind}_, {flags}, x, y, {passed}, b, add); }}"
    )


class _Emulated:
    def __init__(self, kernel):
        if kernel.shared_bytes > DEFAULT.shared_bytes:
            raise Unsupported(f"no GPU would launch it with {kernel.shared_bytes} bytes of shared memory")
        self.kernel = kernel
        source = kernel.source.replace(header("hardware"), HARDWARE)
        source = re.sub(r"DEVICE void (product_(\w+?)_(\d+)_(\w)(\w))\(.*?\n}", _emulated_product, source, flags=re.S)
        arguments = ", ".join(f"Any{{args[{n}]}}" for n in range(len(kernel.kinds) + 1))
        source += f"""
            struct Any {{ void* at; template <class T> operator T() const {{ return *(T*)at; }} }};
            extern "C" const char* run(u32 grid, void** args) {{
              kernel_ = [=] {{ {kernel.name}({arguments}); }};
              return launch_(grid, {kernel.cluster}, {kernel.threads}, {kernel.shared_bytes});
            }}"""
        with tempfile.TemporaryDirectory() as folder:
            options = [
                "-std=c++17",
                "-O1",
                "-w",
                "-fno-strict-aliasing",
                "-fsanitize=alignment",
                "-fno-sanitize-recover",
                "-shared",
                "-fPIC",
                "-Wl,-Bsymbolic",
                "-fno-gnu-unique",
            ]
            subprocess.run(["g++", *options, "-xc++", "-", "-o", f"{folder}/k.so"], input=source, text=True, check=True)
            self.run = ctypes.CDLL(f"{folder}/k.so").run
        self.run.restype = ctypes.c_char_p

    def __call__(self, device, blocks, *args):
        def held(kind, arg):
            number = ctypes.c_double if kind == "d" else ctypes.c_int64
            return arg if kind == "m" else number(arg.data_ptr() if isinstance(arg, torch.Tensor) else arg)

        values = [ctypes.c_int(blocks), *map(held, self.kernel.kinds, args)]
        grid = min(-(-blocks // self.kernel.each), PROCESSORS if self.kernel.persistent else blocks)
        if failure := self.run(grid, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))):
            raise RuntimeError(failure.decode())


def emulated(schedule):
    function = runtime.load(codegen.module_source(schedule, interpret=True), schedule.name, interpret=True)
    names = function.__globals__
    names.update({name: _Emulated(value) for name, value in names.items() if isinstance(value, names["_CudaKernel"])})
    names["_tensor_map"] = _tensor_map
    return function
