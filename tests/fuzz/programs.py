"""A random program as Python source and the recipes of its inputs, so that a failure prints as its own reproducer."""

import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F


def namespace(device="cpu"):
    """What the source of a program may name."""
    types = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
    return {"torch": torch, "F": F, "inf": math.inf, "device": device, **types}


@dataclass(frozen=True)
class Input:
    """`values` names a distribution. For integers it is their range."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: str | tuple[int, int] = "normal"
    layout: str = "dense"
    seed: int = 0

    def make(self, device="cpu"):
        values = self._values().to(self.dtype).to(device)
        if self.layout == "transposed" and values.ndim > 1:
            return values.mT.contiguous().mT
        if self.layout == "gapped" and values.ndim:
            return values.repeat_interleave(2, -1)[..., ::2]
        if self.layout == "misaligned":
            return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(self.shape)
        if self.layout == "expanded" and values.ndim:
            return values[:1].expand(self.shape)
        return values

    def _values(self):
        generator = torch.Generator().manual_seed(self.seed)
        if not isinstance(self.values, str):
            return torch.randint(*self.values, self.shape, generator=generator)
        x = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        length = self.shape[-1] if self.shape else 1
        along = torch.arange(length).view(self.shape[-1:])
        rare = torch.rand(self.shape, generator=generator) * x.numel() < 2
        return {
            "normal": x,
            "offset": x + 100,
            "sunken": x - 150,
            "negative": -1 - x.abs(),
            "wide": x * 12,
            "rising": x + along * (40 / max(length, 1)),
            "ties": x.round(),
            "nan": x.masked_fill(rare, math.nan),
            "hidden": x.masked_fill(along < length * 2 // 3, -math.inf),
        }[self.values]


@dataclass(frozen=True)
class Step:
    """`name = code`. Unless it `rounds`, it only selects, moves or compares values, or works on integers."""

    name: str
    code: str
    rounds: bool

    @property
    def operands(self):
        return list(dict.fromkeys(re.findall(r"\b[xt]\d+\b", self.code)))


@dataclass(frozen=True, repr=False)
class Program:
    """`seed` picks the schedules that are tried."""

    inputs: dict[str, Input]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    dynamic: bool = False
    seed: int = 0

    @property
    def source(self):
        lines = [f"{step.name} = {step.code}" for step in self.steps] + [f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *lines])

    def function(self, device="cpu"):
        names = namespace(device)
        exec(self.source, names)
        return names["program"]

    def arguments(self, device="cpu"):
        return [recipe.make(device) for recipe in self.inputs.values()]

    def __repr__(self):
        inputs = "".join(f"\n    {name!r}: {recipe}," for name, recipe in self.inputs.items())
        steps = "".join(f"\n    Step({step.name!r}, {step.code!r}, {step.rounds})," for step in self.steps)
        return f"Program({{{inputs}\n}}, ({steps}\n), {self.outputs}, dynamic={self.dynamic}, seed={self.seed})"
