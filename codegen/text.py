"""Python text: names that cannot clash, constants and sizes, and users' words made harmless."""

import builtins
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import sympy

from nautilus.errors import Unsupported
from nautilus.ir.sizes import Size

WIDTH = 120


class Names:
    """Hands out each identifier once, as near to the wish as it can."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *keyword.kwlist, *vars(builtins)}
        self._counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = stem = identifier(wish)
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def identifier(wish: str) -> str:
    """An ASCII identifier, as PTX needs, with no leading underscore, which marks the supporting code."""
    plain = unicodedata.normalize("NFKD", wish).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", plain).strip("_")
    return name if name[:1].isalpha() else f"v{name}"


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def comment(text: str) -> list[str]:
    return [f"# {_printable(line)}".rstrip() for line in text.splitlines()]


def docstring(text: str) -> str:
    lines = [_printable(line.replace("\\", "\\\\")) for line in text.splitlines()]
    return '"""' + "\n".join(lines).replace('"""', r"\"\"\"") + '\n"""'


def float_literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def tuple_of(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def call_lines(head: str, arguments: Sequence[str], tail: str = "") -> list[str]:
    """`head(arguments)tail`, on one line if that fits inside a function."""
    line = f"{head}({', '.join(arguments)}){tail}"
    return [line] if len(line) <= WIDTH - 4 else [f"{head}(", *(f"    {text}," for text in arguments), f"){tail}"]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def size_source(size: Size, name: Callable[[sympy.Symbol], str] = str) -> str:
    """A size in Python's exact integer arithmetic."""

    def operand(part: sympy.Expr) -> str:
        text = size_source(part, name)
        return text if re.fullmatch(r"-?\w+", text) else f"({text})"

    if isinstance(size, int) or size.is_Integer:
        return str(size)
    if size.is_Symbol:
        return name(size)
    if isinstance(size, sympy.ceiling):
        return f"-{operand(sympy.floor(-size.args[0], evaluate=False))}"
    numerator, denominator = (size.args[0] if isinstance(size, sympy.floor) else size).as_numer_denom()
    if denominator != 1:
        return f"{operand(numerator)} // {operand(denominator)}"
    if isinstance(size, sympy.floor):
        return size_source(numerator, name)
    if size.is_Add:
        first, *rest = size.as_ordered_terms()
        signed = [("-", -term) if term.could_extract_minus_sign() else ("+", term) for term in rest]
        return size_source(first, name) + "".join(f" {sign} {size_source(term, name)}" for sign, term in signed)
    if size.is_Mul or size.is_Pow or isinstance(size, sympy.Mod):
        return (" * " if size.is_Mul else " ** " if size.is_Pow else " % ").join(map(operand, size.args))
    if isinstance(size, sympy.Min | sympy.Max | sympy.Abs):
        return f"{type(size).__name__.lower()}({', '.join(size_source(part, name) for part in size.args)})"
    raise Unsupported(f"the size {size} cannot be computed on the host")


def module_alias(public: str, own: str) -> str:
    """A module's `__getattr__`, for a function whose `public` name would hide something that the module needs."""
    lines = [f"if name == {public!r}:", f"    return {own}", "raise AttributeError(name)"]
    return "\n".join(["def __getattr__(name):", *indented(lines)])
