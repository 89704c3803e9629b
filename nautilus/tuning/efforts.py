"""What each effort may spend."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    name: str
    seconds: float  # for a function of a few regions, its search included
    region_seconds: float  # for each distinct region of a larger function
    most_seconds: float
    seeds: int  # the candidates that a stage takes from the cost model, before measurements steer
    patience: int  # a stage is finished after this many trials with no gain of 2%
    finalists: int
    rounds: int  # of the final race

    def budget(self, regions: int) -> float:
        """The seconds for a function with so many distinct regions to tune."""
        return min(max(self.seconds, regions * self.region_seconds), self.most_seconds)


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("none", 0, 0, 0, 0, 0, 0, 0),
        Effort("quick", 8, 2.5, 35, 16, 45, 4, 5),
        Effort("full", 54, 15, 240, 50, 200, 8, 9),
    )
}


def serving(effort: str) -> list[str]:
    """The efforts whose results are good enough for `effort`, the greatest first."""
    names = list(EFFORTS)
    return names[names.index(effort) :][::-1]
