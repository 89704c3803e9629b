"""Code that generated modules carry with them. It is kept in ordinary files, and copied out by name."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_GLOBAL_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


@dataclass(frozen=True)
class Support:
    """The imports and definitions at the top level of some files."""

    files: tuple[Path, ...]

    def __add__(self, other: "Support") -> "Support":
        return Support(tuple(dict.fromkeys(self.files + other.files)))

    @property
    def definitions(self) -> dict[str, str]:
        return {name: text for file in self.files for name, text in _definitions(file).items()}

    def module(self, parts: Iterable[str]) -> str:
        """The text of `parts`, after all that they need."""
        parts, definitions = list(parts), self.definitions
        needed: set[str] = set()
        pending = list(parts)
        while pending:
            found = (set(_GLOBAL_NAME.findall(pending.pop())) & definitions.keys()) - needed
            needed |= found
            pending += [definitions[name] for name in found]
        texts = [text for name, text in definitions.items() if name in needed]
        imports = [text for text in texts if text.startswith(("import ", "from "))]
        head = "\n".join(sorted(imports, key=lambda line: (line.startswith("from "), line)))
        return "\n\n\n".join(filter(None, [head, *(text for text in texts if text not in imports), *parts])) + "\n"


@cache
def _definitions(file: Path) -> dict[str, str]:
    text = file.read_text(encoding="utf-8")
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found[node.name] = "\n".join(text.split("\n")[first - 1 : node.end_lineno])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found |= {alias.asname or alias.name: ast.unparse(node) for alias in node.names}
    return found
