"""The stages in order: algebra, regions, rewrites, schedules, tuning, source."""

from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.space import Piece, Setting, Site, Space
from nautilus.rewrites import variants
from nautilus.schedules.regions import partition, region_key
from nautilus.schedules.search import explore


def search(program: Program, setting: Setting) -> list[Piece]:
    """The program as pieces in running order. Each distinct region is searched once."""
    spaces: dict[str, Space] = {}
    pieces: list[Piece] = []
    for part in partition(program):
        if not isinstance(part, Program):
            pieces.append(part)
            continue
        key = region_key(part)
        if key not in spaces:
            terms = [step.body for step in part.steps if isinstance(step, Definition | Update)]
            found, notes = variants(terms, part.bucket)
            spaces[key] = explore(part, found, setting, notes)
        pieces.append(Site(part, spaces[key]))
    return pieces
