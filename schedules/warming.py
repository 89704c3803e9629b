"""The knob `warm`: a short kernel pulls its inputs into the cache while it waits for the one before it to end.

What that gains depends on the other kernel, and is left out of the estimates. It mostly gains, so it comes first.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nautilus.ir.expr import Fetch
from nautilus.ir.space import Choice
from nautilus.ir.target import Target
from nautilus.schedules.family import Family

LONGEST_US = 100  # it saves about a microsecond
LEAST_MEMORY_SHARE = 0.15  # of a kernel's time, that its inputs would take to read
MOST_WARMED, MOST_BLOCKS_EACH = 100, 16  # of a family's best members; blocks of later waves have no wait to fill


def may_warm(family: Family, target: Target, best_us: float) -> bool:
    inputs = {node.tensor for node in family.graph.nodes if isinstance(node, Fetch)}
    reading_us = sum(family.bucket.typical(t.span) * t.dtype.itemsize for t in inputs) / target.bytes_per_us
    is_short = best_us < min(LONGEST_US, reading_us / LEAST_MEMORY_SHARE)
    return target.launches_early and is_short and bool(family.warmings)


def with_warming(
    family: Family, members: Sequence[Choice], thread_blocks: Iterable[float], target: Target
) -> list[Choice]:
    """The members, the first of which have so many `thread_blocks`, each after those like it that warm."""
    few = {n for n, count in enumerate(thread_blocks) if count <= MOST_BLOCKS_EACH * target.processors}
    return [
        replace(choice, knobs={**choice.knobs, "warm": warm}) if warm else choice
        for n, choice in enumerate(members)
        for warm in (*family.warmings * (n in few), 0)
    ]
