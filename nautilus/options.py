"""The options that users pass, checked in one place."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from nautilus.errors import NautilusError

_ALLOWED: dict[str, tuple[Any, ...]] = {
    "effort": ("none", "quick", "full"),
    "backend": ("auto", "triton", "cuda"),
    "strict": (False, True),
    "dynamic": (None, True, False),
    "interpret": (False, True),
}


@dataclass(frozen=True)
class Options:
    effort: Literal["none", "quick", "full"] = "quick"
    backend: Literal["auto", "triton", "cuda"] = "auto"
    strict: bool = False
    dynamic: bool | None = None
    interpret: bool = False

    def __post_init__(self) -> None:
        for name, allowed in _ALLOWED.items():
            if getattr(self, name) not in allowed:
                raise NautilusError(f"{name}={getattr(self, name)!r} is not one of {', '.join(map(repr, allowed))}")

    @classmethod
    def given(cls, **options: Any) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            raise NautilusError(f"unknown option {name!r}; the options are {', '.join(known)}")
        return cls(**options)
