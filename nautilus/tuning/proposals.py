"""Which of a stage's choices to try next: varied picks of the cost model, then neighbours of the best, and Optuna's."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from itertools import zip_longest
from typing import Any

import numpy as np

from nautilus.ir.space import Choice, shapes_blocks
from nautilus.tuning.builds import label
from nautilus.tuning.trials import Trial

# A seed may be estimated slower by a factor of e for each so many knob steps that part it from the earlier seeds.
STEPS_FOR_E, FARTHEST_THAT_COUNTS, SEED_POOL = 12.0, 2.0, 400
RECORDED_SEEDS, FAMILY_SEEDS, SHAPE_SEEDS, SHAPE_DOUBT = 3, 8, 8, 1.15


class Grid:
    """A stage's choices, with each knob measured in steps between the values that it takes in its family."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = {label(choice): choice for choice in choices}
        self.families: dict[str, dict[str, Choice]] = {}
        for name, choice in self.choices.items():
            self.families.setdefault(choice.family, {})[name] = choice
        self.values = {
            family: {
                knob: sorted({choice.knobs.get(knob, 0) for choice in members.values()})
                for knob in sorted({knob for choice in members.values() for knob in choice.knobs})
            }
            for family, members in self.families.items()
        }
        self.places = {name: self.place(choice.family, choice.knobs) for name, choice in self.choices.items()}
        self._tables = {
            family: (list(members), np.array([self.places[name] for name in members], dtype=int))
            for family, members in self.families.items()
        }

    def place(self, family: str, knobs: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(
            min(sum(value < knobs.get(knob, 0) for value in values), len(values) - 1)
            for knob, values in self.values[family].items()
        )

    def _steps(self, family: str, place: Sequence[int]) -> tuple[list[str], Any]:
        """The family's members, and how many knob steps each is from `place`."""
        names, places = self._tables[family]
        return names, np.abs(places - np.array(place, dtype=int)).sum(1)

    def unlikeness(self, name: str, other: str) -> float:
        """Steps between two of a family. Doubling a tile or flipping a switch is one; a stage more or less is less."""
        ours, theirs = self.choices[name].knobs, self.choices[other].knobs
        pairs = ((ours.get(knob, 0), theirs.get(knob, 0)) for knob in ours.keys() | theirs.keys())
        return sum(min(math.log2(a / b) ** 2, 1.0) if min(a, b) > 0 else float(a != b) for a, b in pairs)

    def nearest(self, family: str, place: Sequence[int], taken: Collection[str]) -> str | None:
        """Of equally near ones, the cost model's favourite."""
        names, steps = self._steps(family, place)
        return next((names[at] for at in np.argsort(steps, kind="stable") if names[at] not in taken), None)

    def neighbours(self, centre: str, reach: int) -> Iterator[str]:
        """The choices of the same family that are at most `reach` knob steps away."""
        names, steps = self._steps(self.choices[centre].family, self.places[centre])
        return (names[at] for at in np.flatnonzero((steps > 0) & (steps <= reach)))

    def seeds(self, recorded: Iterable[Choice]) -> Iterator[str]:
        """The best, those like the `recorded` winners, the best of each shape and family, and varied ones."""
        chosen = [next(iter(self.choices))]
        alike = (self.nearest(c.family, self.place(c.family, c.knobs), ()) for c in recorded if c.family in self.values)
        chosen += list(dict.fromkeys(filter(None, alike)))[:RECORDED_SEEDS]
        leaders = [next(iter(members)) for members in self.families.values()]
        # A library call has no knobs, costs no build, and is the time to beat.
        families = sorted(leaders, key=lambda name: bool(self.places[name]))[:FAMILY_SEEDS]
        chosen += [name for pair in zip_longest(self._shapes()[1:], families) for name in pair if name]
        yield from chosen
        yield from self.varied([*list(self.choices)[:SEED_POOL], *leaders], chosen)

    def _shapes(self) -> list[str]:
        """The best choice for each shape of block. The cost model is less sure of shapes than of switches."""
        best, found = next(iter(self.choices.values())).estimate_us, dict[object, str]()
        for name, choice in self.choices.items():
            if choice.estimate_us <= SHAPE_DOUBT * best:
                roughly = (round(4 * math.log2(n + 0.5)) for knob, n in choice.knobs.items() if shapes_blocks(knob))
                found.setdefault((choice.family, *roughly), name)
        return list(found.values())[:SHAPE_SEEDS]

    def varied(self, names: Iterable[str], chosen: Sequence[str]) -> Iterator[str]:
        """Of `names`, each time the one that is best estimated and least like those before it and the `chosen`."""
        pool = dict.fromkeys(names, FARTHEST_THAT_COUNTS)
        while True:
            for seed in chosen:
                pool.pop(seed, None)
                for name in pool.keys() & self.families[self.choices[seed].family].keys():
                    pool[name] = min(pool[name], self.unlikeness(name, seed))
            if not pool:
                return
            chosen = [max(pool, key=lambda n: pool[n] / STEPS_FOR_E - math.log(self.choices[n].estimate_us + 1e-3))]
            yield chosen[0]


class Advisor:
    """Optuna's tree-structured Parzen estimator over the knob steps of one family."""

    def __init__(self, grid: Grid, family: str, seed: int) -> None:
        optuna = _optuna()
        self._grid, self._family, self._told = grid, family, set[str]()
        self._study = quiet_study(sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed))
        self._knobs: dict[str, Any] = {
            knob: optuna.distributions.IntDistribution(0, len(values) - 1)
            for knob, values in grid.values[family].items()
        }

    def propose(self, trials: Mapping[str, Trial], taken: Collection[str]) -> str | None:
        """The untried choice nearest to what Optuna asks for."""
        optuna = _optuna()
        worst = max((trial.us for trial in trials.values() if trial.us), default=1.0)
        for name in [name for name in trials if name not in self._told and trials[name].family == self._family]:
            self._told.add(name)
            params, value = dict(zip(self._knobs, self._grid.places[name], strict=True)), trials[name].us or 2 * worst
            self._study.add_trial(optuna.trial.create_trial(params=params, distributions=self._knobs, value=value))
        asked = self._study.ask(self._knobs)
        # What is measured is the nearest choice and not this point, so it is told under its own knobs.
        self._study.tell(asked, state=optuna.trial.TrialState.FAIL)
        return self._grid.nearest(self._family, [asked.params[knob] for knob in self._knobs], taken)


@cache
def _optuna() -> Any:
    """It is slow to import, and a short search never needs it.

    It keeps the errors of its optional imports for good, with each frame of the stack and the tensors in those.
    So it is imported on a stack of its own.
    """
    with ThreadPoolExecutor(1) as apart:
        return apart.submit(import_module, "optuna").result()


def quiet_study(**settings: Any) -> Any:
    """A study, made without the line that Optuna logs."""
    optuna = _optuna()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(**settings)
    finally:
        optuna.logging.set_verbosity(verbosity)
