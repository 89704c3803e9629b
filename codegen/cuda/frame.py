"""What each kind of kernel hands over to be wrapped."""

from dataclasses import dataclass

from nautilus.codegen.cuda.scalars import Vocabulary


@dataclass(frozen=True)
class Frame:
    """The `lines` of a kernel's function, which needs the two headers and `definitions`, and how it is launched.

    A thread block runs `each` blocks of the tile program at a time. If it is `persistent`, it then takes more.
    """

    words: Vocabulary
    lines: list[str]
    threads: int
    shared_bytes: int
    each: int = 1
    persistent: bool = False
    resident: int = 1  # thread blocks that must fit on one processor
    definitions: tuple[str, ...] = ()
