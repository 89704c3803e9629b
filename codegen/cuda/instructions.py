"""The tensor cores' instruction, which has one spelling for each shape and placement of operands."""

from dataclasses import dataclass

import torch

from nautilus.ir.printer import short_type


@dataclass(frozen=True)
class Product:
    """64 rows by `columns`, 16 deep. An operand in shared memory is `across` if its lines run across the sum."""

    columns: int
    dtype: torch.dtype
    left_in_registers: bool
    left_across: bool
    right_across: bool

    @property
    def name(self) -> str:
        left = "r" if self.left_in_registers else "t" if self.left_across else "n"
        return f"product_{short_type(self.dtype)}_{self.columns}_{left}{'t' if self.right_across else 'n'}"

    @property
    def definition(self) -> str:
        """A function of two of a thread's rows, the operands, and whether to add to what the rows hold."""
        count, kind = self.columns // 2, short_type(self.dtype)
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
            f'    "wgmma.mma_async.sync.aligned.m64n{self.columns}k16.f32.{kind}.{kind} "\n'
            f'    "{{{", ".join(f"%{n}" for n in range(count))}}}, "\n'
            f'    "{left}, %{count}, p, 1, 1, {", ".join(str(int(flag)) for flag in flags)}; }}"\n'
            f"    : {', '.join(sums)}\n"
            f"    : {', '.join(inputs)});\n"
            "}"
        )
