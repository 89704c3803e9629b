import threading
from dataclasses import replace

import pytest
import torch

from nautilus.errors import DeviceLost, Unsupported
from nautilus.ir.space import Choice
from nautilus.schedules import search
from nautilus.tuning import proposals
from nautilus.tuning.builds import label
from nautilus.tuning.contest import Contest
from nautilus.tuning.efforts import EFFORTS
from nautilus.tuning.proposals import Grid
from nautilus.tuning.records import Records
from nautilus.tuning.trials import Trial
from tests.tuning.machines import Searched, Simulated, Unbuilt, prefers_four_warps, row_sums


def test_the_fastest_candidate_wins_and_progress_is_told(rows):
    seen = []
    (decision,) = rows.tune(Simulated(), watch=seen.append)
    assert decision.choices[0].knobs["warps"] == 4
    assert decision.measured_us == 50
    assert [progress.trials for progress in seen] == list(range(1, len(seen) + 1))
    assert seen[-1].best_us == 50


def test_the_budget_holds(rows):
    machine = Simulated()
    rows.tune(machine)
    assert 6 < machine.clock <= 10


def test_the_budget_grows_with_the_regions_up_to_a_limit():
    assert [EFFORTS["quick"].budget(regions) for regions in (1, 3, 8, 100)] == [8, 8, 20, 35]


def test_with_no_time_at_all_the_cost_models_pick_is_still_checked(rows):
    (decision,) = rows.tune(Simulated(), seconds=0)
    assert decision.measured_us
    assert len(rows.record().trials) == 1


def test_a_search_ends_at_the_floor(rows):
    machine = Simulated(speed=lambda _: rows.spaces[0].plans[0].stages[0].floor_us)
    rows.tune(machine)
    assert machine.clock < 3


def test_a_record_is_replayed_with_no_trial(rows):
    (first,), again = rows.tune(Simulated()), Simulated()
    (second,) = rows.tune(again)
    assert again.timed == 0
    assert (second.choices, second.measured_us) == (first.choices, first.measured_us)


def test_a_record_serves_neither_a_greater_effort_nor_another_gpu(rows):
    rows.tune(Simulated())
    longer, other = Simulated(seconds_a_trial=10), Simulated(seconds_a_trial=2)
    other.name = "another GPU"
    rows.tune(longer, "full")
    rows.tune(other)
    assert longer.timed and other.timed


def test_a_stop_keeps_the_best_so_far_and_does_not_count_as_the_effort(rows):
    stop, seen = threading.Event(), []

    def watch(progress):
        seen.append(progress)
        if progress.trials == 3:
            stop.set()

    (decision,) = rows.tune(Simulated(), stop=stop, watch=watch)
    assert len(seen) == 3
    assert decision.measured_us == seen[-1].best_us
    assert rows.record().effort == "none"


def test_a_similar_kernel_starts_from_the_recorded_winner(rows):
    (won,) = rows.tune(Simulated(speed=lambda kernel: 90.0 - kernel.knobs["warps"]))
    similar = Searched(row_sums, torch.randn(6, 208))
    similar.tune(Simulated(seconds_a_trial=2))
    assert label(won.choices[0]) in [trial.label for trial in similar.record().trials[:2]]


def test_a_known_failure_is_not_built_again(rows):
    refused = []

    class Picky(Unbuilt):
        def __call__(self):
            if self.kernel.knobs["warps"] != 4:
                refused.append(repr(self))
                raise Unsupported("it does not fit")
            return super().__call__()

    rows.tune(Simulated(seconds_a_trial=2), job=Picky)
    known = refused[: sum(trial.outcome == "unbuildable" for trial in rows.record().trials)]
    refused.clear()
    rows.tune(Simulated(seconds_a_trial=10), "full", job=Picky)
    assert known and refused and not set(known) & set(refused)


def test_measurements_lead_to_a_best_that_the_cost_model_ranks_low(rows):
    stage = rows.spaces[0].plans[0].stages[0]
    family = max(Grid(stage.choices).families.values(), key=len)
    contest = Contest(replace(stage, choices=list(family.values())), replace(EFFORTS["quick"], seeds=4))
    goal = contest.grid.places[label(contest.stage.choices[-1])]
    while contest.best_us != 100 and (choice := contest.propose()):
        steps = sum(abs(a - b) for a, b in zip(contest.grid.places[label(choice)], goal, strict=True))
        contest.hear(Trial.of(stage.key, choice, "timed", 100 + 10 * steps))
    assert len(contest.trials) < len(contest.stage.choices) / 2


def test_few_trials_go_to_families_that_are_far_behind(rows):
    stage = rows.spaces[0].plans[0].stages[0]
    contest = Contest(stage, replace(EFFORTS["quick"], seeds=10))
    fast = max(contest.grid.families, key=lambda family: len(contest.grid.families[family]))
    for _ in range(50):
        choice = contest.propose()
        contest.hear(Trial.of(stage.key, choice, "timed", choice.estimate_us * (100 if choice.family == fast else 300)))
    assert [trial.family for trial in contest.trials.values()][10:] == [fast] * 40


def test_the_callers_tensors_and_random_state_are_untouched():
    def step(cache, x, places):
        cache.mul_(0.5)
        return (x[places] + torch.rand_like(x)).sum(-1)

    args = torch.randn(40), torch.randn(6, 20), torch.randint(6, (6,))
    searched = Searched(step, *args)
    before, state = [arg.clone() for arg in args], torch.get_rng_state()
    assert all(decision.measured_us for decision in searched.tune(Simulated(seconds_a_trial=1)))
    assert all(map(torch.equal, args, before))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_repeated_region_is_tuned_once():
    def layers(x):
        for _ in range(3):
            x = torch.linalg.qr(x.softmax(-1)).Q.contiguous()
        return x

    searched = Searched(layers, torch.randn(8, 8))
    decisions = searched.tune(Simulated(seconds_a_trial=0.5))
    assert all(decision.measured_us for decision in decisions)
    assert len(decisions) < sum(hasattr(piece, "space") for piece in searched.pieces)


def short_of_memory(which):
    def speed(kernel):
        if which(kernel):
            raise torch.OutOfMemoryError("out of memory")
        return prefers_four_warps(kernel)

    return Simulated(speed)


def test_a_candidate_that_runs_out_of_memory_costs_one_trial(rows):
    turns = iter(range(10**6))
    (decision,) = rows.tune(short_of_memory(lambda _: next(turns) == 1))
    assert decision.measured_us == 50
    assert [trial.outcome for trial in rows.record().trials].count("memory") == 1


def test_with_no_memory_at_all_the_cost_model_decides_and_nothing_is_recorded(rows):
    tuner = rows.tuner(short_of_memory(lambda _: True))
    (decision,) = tuner.run(rows.program, rows.args).values()
    assert decision.choices == (rows.spaces[0].plans[0].stages[0].choices[0],)
    assert decision.measured_us is None
    assert not tuner.complete
    assert rows.record() is None


def test_a_candidate_that_kills_the_device_is_named_and_never_tried_again(rows):
    class Dying(Simulated):
        def settle(self):
            raise RuntimeError("illegal memory access")

        def timers(self, *_):
            self.settle()

    with pytest.raises(DeviceLost, match="illegal memory access"):
        rows.tune(Dying())
    (crashed,) = Records(Simulated.name, rows.setting).find(rows.spaces[0]).trials
    rows.tune(Simulated(seconds_a_trial=1))
    assert [trial.outcome for trial in rows.record().trials if trial.label == crashed.label] == ["crashed"]


def test_a_family_whose_first_choice_disappoints_is_heard_again(rows, monkeypatch):
    monkeypatch.setattr(proposals, "SHAPE_SEEDS", 1)
    stage = rows.spaces[0].plans[0].stages[0]
    contest = Contest(stage, replace(EFFORTS["quick"], seeds=len(Grid(stage.choices).families)))
    fast, rival = sorted(contest.grid.families, key=lambda family: -len(contest.grid.families[family]))[:2]
    for _ in range(len(contest.grid.families) + 4):
        choice = contest.propose()
        contest.hear(Trial.of(stage.key, choice, "timed", {fast: 1000, rival: 1700}.get(choice.family, 5000)))
    assert sum(trial.family == rival for trial in contest.trials.values()) == 3


def test_other_shapes_of_block_come_before_other_switches():
    def choice(rows, lazy, estimate):
        return Choice("one", {"i0": rows, "lazy": lazy}, estimate)

    grid = Grid([choice(128, 1, 10), choice(128, 0, 10.1), choice(160, 1, 11), choice(160, 0, 11.1), choice(64, 1, 30)])
    assert [grid.choices[name].estimate_us for name in dict.fromkeys(grid.seeds([]))][:2] == [10, 11]


def test_a_small_stage_does_not_keep_the_fastest_plan_out(monkeypatch):
    monkeypatch.setattr(search, "PLAN_SLACK", 10)
    monkeypatch.setattr(search, "_only_adds_to", lambda *_: False)
    searched = Searched(lambda x, weight: x.erf() @ weight, torch.randn(16, 24), torch.randn(24, 64))
    (space,) = searched.spaces
    plan = next(plan for plan in space.plans[1:] if len(plan.stages) == 2)
    small, large = (stage.program.name for stage in plan.stages)

    def speed(kernel):
        reads_the_part = any(tensor.name == small for tensor in kernel.tensors)
        return 1.0 if kernel.name == small else 100.0 if reads_the_part else 200.0

    (decision,) = searched.tune(Simulated(speed, seconds_a_trial=1))
    assert [stage.program.name for stage in decision.plan.stages] == [small, large]
