"""What the compiler knows of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Limits are the architecture's. Rates are those of its usual data-centre or flagship card, per microsecond."""

    name: str
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one block may use
    cache_bytes: int
    bytes_per_us: float
    cache_bytes_per_us: float
    matrix_flops_per_us: float  # dense, on 16-bit operands
    cycles_per_us: float
    has_tma: bool
    matrix_rows: int  # the rows of one tensor-core instruction at full rate
    memory_bytes: int
    registers: int = 65536  # in one processor

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can start up while the one before it ends."""
        return self.capability >= (9, 0)
