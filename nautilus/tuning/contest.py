"""The state of the search among one stage's choices."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import count

from nautilus.ir.space import Choice, Stage
from nautilus.tuning.builds import label
from nautilus.tuning.efforts import Effort
from nautilus.tuning.proposals import Advisor, Grid
from nautilus.tuning.trials import Trial

NEAR_FLOOR, WRONG_FLOOR, GAIN = 1.01, 0.97, 0.98
RIVAL = 1.15  # the neighbours of a choice this near to the best are worth trying too
UNLUCKY = 2.0  # one more wave of blocks than the cost model expects can make a choice this much slower
KEENNESS = 7  # a family that is 10% behind gets half as much of Optuna's advice
MOST_WRONG_IN_A_FAMILY, ADVICE_EVERY, FEWEST_FOR_ADVICE, FAIR_HEARING = 3, 3, 6, 3


class Contest:
    """Proposes choices for `stage`, and hears what became of them. Stages of equal key share one."""

    def __init__(self, stage: Stage, effort: Effort, recorded: Iterable[Choice] = (), seed: int = 0) -> None:
        self.stage, self._effort, self._seed = stage, effort, seed
        self.grid = Grid(stage.choices)
        self.trials: dict[str, Trial] = {}
        self.taken: set[str] = set()
        self.proposed, self.closed = 0, False
        self._seeds = self.grid.seeds(recorded)
        self._turns, self._since_gain, self._last_gain_us = count(1), 0, math.inf
        self._advisors: dict[str, Advisor] = {}
        self._advised = Counter[str]()

    @property
    def ranking(self) -> list[Trial]:
        """The timed trials, the fastest first."""
        return sorted((trial for trial in self.trials.values() if trial.us), key=lambda trial: trial.us or 0)

    @property
    def best_us(self) -> float | None:
        return min((trial.us for trial in self.trials.values() if trial.us), default=None)

    @property
    def expected_us(self) -> float:
        return self.best_us or self.stage.choices[0].estimate_us

    @property
    def finished(self) -> bool:
        best, floor = self.best_us, self.stage.floor_us
        # A time well under the floor only shows that the floor is wrong.
        at_floor = best is not None and floor * WRONG_FLOOR <= best <= floor * NEAR_FLOOR
        return self.closed or at_floor or self._since_gain >= self._effort.patience

    def hear(self, trial: Trial) -> None:
        if trial.label not in self.grid.choices:
            return
        self._since_gain += 1
        if trial.us and trial.us < GAIN * self._last_gain_us:  # small steps add up to a gain
            self._since_gain, self._last_gain_us = 0, trial.us
        self.trials[trial.label] = trial
        self.taken.add(trial.label)
        wrong = Counter(trial.family for trial in self.trials.values() if trial.outcome == "wrong")
        if wrong[trial.family] >= MOST_WRONG_IN_A_FAMILY:
            self.taken.update(self.grid.families[trial.family])

    def remember(self, trial: Trial) -> None:
        """Take in a trial of an earlier search, which uses up none of this one's patience."""
        self.hear(trial)
        self._since_gain = 0

    def take(self, choice: Choice) -> bool:
        """Whether the choice was still free."""
        free = label(choice) not in self.taken
        self.taken.add(label(choice))
        self.proposed += free
        return free

    def propose(self) -> Choice | None:
        """A choice that nobody has tried. With none left, the contest is closed."""
        name = None
        if len(self.taken) >= self._effort.seeds and self.best_us:
            advice_first = next(self._turns) % ADVICE_EVERY == 0
            name = self._outsider() or (self._advice() if advice_first else None) or self._neighbour() or self._advice()
        name = name or self._free(self._seeds) or self._free(self.grid.choices)
        if name is None:
            self.closed = True
            return None
        self.take(self.grid.choices[name])
        return self.grid.choices[name]

    def _free(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name not in self.taken), None)

    def _outsider(self) -> str | None:
        """One bad member says little of a family that by its estimate would still win."""
        for members in self.grid.families.values():
            tried = [name for name in members if name in self.taken]
            times = [us for name in tried if name in self.trials and (us := self.trials[name].us)]
            promise = max(next(iter(members.values())).estimate_us, min(times, default=math.inf) / UNLUCKY)
            hopeful = len(tried) < FAIR_HEARING and promise < self.expected_us
            if hopeful and (name := self._free(self.grid.varied(members, tried))):
                return name
        return None

    def _neighbour(self) -> str | None:
        ranking = self.ranking
        leaders = {trial.family: trial for trial in reversed(ranking)}
        rivals = [t for t in ranking if (t.us or 0) <= RIVAL * self.expected_us and leaders[t.family] is t]
        circles = [*((trial, 1) for trial in (*rivals[:3], *ranking[1:2])), (ranking[0], 2)]
        return self._free(name for trial, reach in circles for name in self.grid.neighbours(trial.label, reach))

    def _advice(self) -> str | None:
        if len(self.trials) < FEWEST_FOR_ADVICE:
            return None
        leaders = {t.family: t.us or 0 for t in reversed(self.ranking) if self._free(self.grid.families[t.family])}
        if not leaders:
            return None
        family = max(leaders, key=lambda family: leaders[family] ** -KEENNESS / (1 + self._advised[family]))
        self._advised[family] += 1
        if family not in self._advisors:
            self._advisors[family] = Advisor(self.grid, family, self._seed)
        return self._advisors[family].propose(self.trials, self.taken)
