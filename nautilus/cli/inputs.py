"""The text of `--input` and `--size`."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from nautilus.errors import NautilusError
from nautilus.ir.printer import SHORT_TYPES

_TYPES = {
    **{short: dtype for dtype, short in SHORT_TYPES.items()},
    **{str(dtype).removeprefix("torch."): dtype for dtype in SHORT_TYPES},
    "fp16": torch.half,
    "fp32": torch.float,
    "fp64": torch.double,
    **{name: getattr(torch, name) for name in ("half", "float", "double", "int", "long")},
}
_INPUT = re.compile(r"\s*(?:torch\.)?(\w+)\s*\[([^\[\]]*)\]\s*(?:<\s*([0-9][0-9_]{0,24})\s*)?", re.ASCII)
_NUMBER = re.compile(r"0|[1-9][0-9_]{0,24}")  # with no leading zero, so that 4,096 is not taken for two sizes
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_EXAMPLES = "write it as bf16[2,32,4096,128] or i64[8192]<50257"
MOST_DIMENSIONS, MOST_ELEMENTS, MOST_COMBINATIONS = 16, 2**56, 16


@dataclass(frozen=True)
class InputType:
    """A tensor to draw at random. Integers lie below `below`. `names` has the dimensions that may vary."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    below: int | None = None
    names: Mapping[int, str] = field(default_factory=dict)

    def draw(self, device: str, resize: Callable[[int], int] = int) -> torch.Tensor:
        shape = tuple(map(resize, self.shape))
        if self.dtype.is_floating_point:
            return torch.randn(shape, dtype=self.dtype, device=device)
        return torch.randint(resize(self.below) if self.below else 2, shape, dtype=self.dtype, device=device)


def parse_inputs(inputs: Sequence[str], sizes: Sequence[str] = ()) -> list[list[InputType]]:
    """The inputs at each combination of the sizes to tune for, from the smallest to the largest."""
    values: dict[str, set[int]] = {}
    for name, numbers in map(_parse_size, sizes):
        values.setdefault(name, set()).update(numbers)
    if math.prod(map(len, values.values())) > MOST_COMBINATIONS:
        raise NautilusError(f"--size: one file holds at most {MOST_COMBINATIONS} combinations of sizes")
    combinations = (dict(zip(values, each, strict=True)) for each in itertools.product(*map(sorted, values.values())))
    parsed = [[parse_input(text, combination) for text in inputs] for combination in combinations]
    for name in values.keys() - {name for each in parsed[0] for name in each.names.values()}:
        raise NautilusError(f"--size {name}: no --input has a size of that name")
    return parsed


def parse_input(text: str, sizes: Mapping[str, int]) -> InputType:
    def refusal(why: str) -> NautilusError:
        return NautilusError(f"--input {text!r}: {why}")

    found = _INPUT.fullmatch(text)
    if not found:
        raise refusal(_EXAMPLES)
    dtype, below = _TYPES.get(found[1].lower()), int(found[3].replace("_", "")) if found[3] else None
    if dtype is None:
        raise refusal(f"unknown type {found[1]!r}; the types are {', '.join(SHORT_TYPES.values())}")
    words = [word.strip() for word in found[2].strip().removesuffix(",").split(",")] if found[2].strip() else []
    for word in words:
        if _NAME.fullmatch(word) and word not in sizes:
            raise refusal(f"say what {word} to tune for, as in --size {word}=4096")
        if word not in sizes and not _NUMBER.fullmatch(word):
            raise refusal(f"{word!r} is not a size; {_EXAMPLES}")
    shape = tuple(sizes.get(word) or int(word.replace("_", "")) for word in words)
    if len(shape) > MOST_DIMENSIONS or math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise refusal("no tensor can be that large")
    if dtype.is_floating_point or dtype == torch.bool:
        if below is not None:
            raise refusal("only an integer input has a range")
    elif below is None:
        raise refusal(f"an integer input names its range, as in {text.strip()}<100")
    elif not 0 < below <= min(torch.iinfo(dtype).max + 1, 2**63 - 1):
        raise refusal(f"{found[1]} cannot range below {below}")
    return InputType(dtype, shape, below, {dim: word for dim, word in enumerate(words) if word in sizes})


def _parse_size(text: str) -> tuple[str, list[int]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    words = [word.strip() for word in listed.split(",")]
    numbers = [int(word.replace("_", "")) if _NUMBER.fullmatch(word) else 0 for word in words]
    if not _NAME.fullmatch(name) or min(numbers) < 2:
        raise NautilusError(f"--size {text!r}: write it as S=4096 or S=512,4096, with sizes of 2 or more")
    return name, numbers
