"""The GPUs that Nautilus builds for, as data."""

from dataclasses import replace
from typing import Any

import torch

from nautilus.errors import NautilusError
from nautilus.ir.target import Target

_KIB, _MIB, _GIB = 1024, 1024**2, 1024**3
# The sm_90a memory and matrix rates were measured on an H100 80GB HBM3. The rest are approximate, and only rank.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 108, 163 * _KIB, 40 * _MIB, 1.8e6, 4.0e6, 2.8e8, 1410, False, 16, 40 * _GIB),
        Target("sm_86", (8, 6), 84, 99 * _KIB, 6 * _MIB, 0.7e6, 2.0e6, 1.3e8, 1740, False, 16, 24 * _GIB),
        Target("sm_89", (8, 9), 128, 99 * _KIB, 72 * _MIB, 0.9e6, 4.5e6, 1.6e8, 2520, False, 16, 24 * _GIB),
        Target("sm_90a", (9, 0), 132, 227 * _KIB, 50 * _MIB, 3.0e6, 1.0e7, 7.98e8, 1755, True, 64, 80 * _GIB),
        Target("sm_100", (10, 0), 148, 227 * _KIB, 126 * _MIB, 7.0e6, 12.0e6, 1.6e9, 1900, True, 64, 180 * _GIB),
        Target("sm_120", (12, 0), 170, 99 * _KIB, 96 * _MIB, 1.6e6, 6.0e6, 2.1e8, 2400, True, 16, 32 * _GIB),
    )
}
DEFAULT = TARGETS["sm_90a"]


def named(name: str) -> Target:
    """The target that a user means, however they spell it: `sm_90a`, `SM90` or `sm_90`."""
    digits = name.strip().lower().removeprefix("sm").removeprefix("_").removesuffix("a")
    for target in TARGETS.values():
        if digits == "".join(map(str, target.capability)):
            return target
    raise NautilusError(f"unknown target {name!r}; the known ones are {', '.join(TARGETS)}")


def of_device(device: torch.device) -> Target:
    """The nearest known architecture, with this card's own counts and limits."""
    card: Any = torch.cuda.get_device_properties(device)
    capability = card.major, card.minor
    older = [target for target in TARGETS.values() if target.capability <= capability]
    if not older:
        raise NautilusError(f"{card.name} is older than sm_80, the oldest GPU that Nautilus builds for")
    return replace(
        older[-1],
        capability=capability,
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        cache_bytes=card.L2_cache_size,
        memory_bytes=card.total_memory,
    )
