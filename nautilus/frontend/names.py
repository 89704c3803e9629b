"""Names for tensors and symbols, taken from the user's code."""

import keyword
import re
from collections import Counter


class Names:
    """Hands out identifiers, each once."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._uses: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        stem = name = identifier(hint)
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


def identifier(text: str) -> str:
    name = "_".join(re.findall(r"\w+", text, re.ASCII)).lstrip("_") or "value"
    if name[0].isdigit():
        return f"t_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name
