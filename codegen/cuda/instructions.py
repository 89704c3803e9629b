"""The tensor cores' instruction, which has one spelling for each shape and placement of operands."""

from dataclasses import dataclass

import torch

from nautilus.errors import Unsupported

_KINDS = {
    torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "tf32",
    torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2",
}  # fmt: skip


@dataclass(frozen=True)
class Product:
    """64 rows by `columns`, 32 bytes deep. An operand in shared memory is `across` if its lines run across the sum.

    Only one of 16 bits may be, or lie in registers. Of a float32, the leading 19 bits are read.
    """

    columns: int
    dtype: torch.dtype
    left_in_registers: bool
    left_across: bool
    right_across: bool

    def __post_init__(self) -> None:
        plain = not (self.left_in_registers or self.left_across or self.right_across)
        if self.dtype not in _KINDS or not (self.depth == 16 or plain):
            raise Unsupported(f"the tensor cores cannot take these operands in {self.dtype}")

    @property
    def depth(self) -> int:
        return 32 // self.dtype.itemsize

    @property
    def name(self) -> str:
        left = "r" if self.left_in_registers else "t" if self.left_across else "n"
        return f"product_{_KINDS[self.dtype]}_{self.columns}_{left}{'t' if self.right_across else 'n'}"

    @property
    def definition(self) -> str:
        """A function of two of a thread's rows, the operands, and whether to add to what the rows hold."""
        count, kind = self.columns // 2, _KINDS[self.dtype]
        sums = [f'"+f"({half}[{c + n}])' for c in range(0, count // 2, 2) for half in ("x", "y") for n in (0, 1)]
        inputs = ['"l"(b)', '"r"(add)']
        if self.left_in_registers:
            parameters, flags = "u32 a0, u32 a1, u32 a2, u32 a3", [self.right_across]
            left = "{" + ", ".join(f"%{count + 2 + n}" for n in range(4)) + "}"
            inputs += [f'"r"(a{n})' for n in range(4)]
        else:
            parameters, flags, left = "u64 a", [self.left_across, self.right_across], f"%{count + 2}"
            inputs.append('"l"(a)')
        rows = ", ".join(f"float (&{half})[{count // 2}]" for half in ("x", "y"))
        return (
            f"DEVICE void {self.name}({rows}, {parameters}, u64 b, int add) {{\n"
            f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "\n'
            f'    "wgmma.mma_async.sync.aligned.m64n{self.columns}k{self.depth}.f32.{kind}.{kind} "\n'
            f'    "{{{", ".join(f"%{n}" for n in range(count))}}}, "\n'
            f'    "{left}, %{count}, p, 1, 1{"".join(f", {int(flag)}" for flag in flags if self.depth == 16)}; }}"\n'
            f"    : {', '.join(sums)}\n"
            f"    : {', '.join(inputs)});\n"
            "}"
        )
