"""Running generated source as a module, which both building and loading need."""

import hashlib
import linecache
import threading
from types import ModuleType

# Triton's interpreter patches `triton.language` while it runs, so no thread may build or load in the meantime.
TRITON_LOCK = threading.RLock()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def execute(source: str) -> ModuleType:
    """A new module. Triton and tracebacks read its text from `linecache`, so nothing is written to disk."""
    module = ModuleType(f"nautilus_{digest(source)[:16]}")
    path = f"{module.__name__}.py"
    code = compile(source, path, "exec", dont_inherit=True)
    with TRITON_LOCK:
        linecache.cache[path] = len(source), None, [f"{line}\n" for line in source.split("\n")], path
        exec(code, vars(module))
    return module
