"""What each effort may spend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    seconds: float  # for a whole function, its search included
    seeds: int  # the candidates that a stage takes from the cost model, before measurements steer
    patience: int  # a stage is finished after this many trials with no gain
    finalists: int
    rounds: int  # of the final race


EFFORTS = {
    effort.name: effort
    for effort in (Effort("none", 0, 0, 0, 0, 0), Effort("quick", 8, 20, 60, 4, 5), Effort("full", 54, 50, 300, 8, 9))
}


def serving(effort: str) -> list[str]:
    """The efforts whose results are good enough for `effort`, the greatest first."""
    names = list(EFFORTS)
    return names[names.index(effort) :][::-1]
