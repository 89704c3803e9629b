"""Compiled functions among autograd's other features. The algebra's evaluator stands in for the kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.accuracy import judge
from examples.train_gpt2 import GPT2, Config
from nautilus import NautilusError
from tests.frontend.lifting import Evaluated
from tests.training.gradients import evaluated, largest_tensor, with_gradients
from tests.training.test_algebra import LENGTH, passes_over_scores, plain, qkv, scores


def leaves():
    return [a.double().requires_grad_() for a in qkv()]


def gradients_of(model, run):
    model.zero_grad()
    run().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_model_under_autocast_meets_the_contract():
    torch.manual_seed(0)
    model, (tokens, targets) = GPT2(Config(150, 80, 16, 2, 1)), torch.randint(150, (2, 2, 80))
    wide, lifted = copy.deepcopy(model).double(), Evaluated(model, strict=False)

    def under_autocast(function):
        with torch.autocast("cpu", torch.bfloat16):
            return function(tokens, targets)

    ours, eager = (gradients_of(model, lambda f=f: under_autocast(f)) for f in (lifted, model))
    for results in zip(ours, eager, gradients_of(wide, lambda: wide(tokens, targets)), strict=True):
        assert judge(*results)["right"]
    assert largest_tensor(*lifted.programs) < 2 * 2 * 80 * 80 / 2


def test_gradients_accumulate_and_a_retained_graph_runs_again():
    def twice(function):
        args = leaves()
        loss = function(*args).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        function(*args).sum().backward()
        return [a.grad for a in args]

    torch.testing.assert_close(twice(Evaluated(plain)), twice(plain))


def test_only_some_arguments_need_a_gradient():
    for wanted in range(3):
        args = [a.double().requires_grad_(n == wanted) for n, a in enumerate(qkv())]
        ours, theirs = (torch.autograd.grad(f(*args).square().sum(), args[wanted]) for f in (Evaluated(plain), plain))
        torch.testing.assert_close(ours, theirs)


def test_a_checkpoint_inside_saves_only_its_arguments():
    def block(q, k, v):
        return plain(q.sin(), k, v).tanh()

    forward, backward = evaluated(lambda *args: checkpoint(block, *args, use_reentrant=False), qkv())
    assert len(backward.inputs) == 3 + 1
    assert largest_tensor(forward, backward) == 2 * 2 * LENGTH * 4
    assert len([step for step in passes_over_scores(backward) if step.tensor.shape[-1] == 4]) == 1 + 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around(reentrant):
    def gradients(function):
        args = leaves()
        checkpoint(function, *args, use_reentrant=reentrant).square().sum().backward()
        return [a.grad for a in args]

    torch.testing.assert_close(gradients(Evaluated(plain)), gradients(plain))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_one_mask_in_both_passes(checkpointed):
    def dropped(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.5) @ v

    def function(*args):
        return checkpoint(dropped, *args, use_reentrant=False) if checkpointed else dropped(*args)

    lifted, (q, k, v) = Evaluated(function, strict=False), leaves()
    torch.manual_seed(0)
    ours = with_gradients(lifted, (q, k, v))
    # The same draw with the identity for values shows the mask.
    columns = []
    for part in torch.eye(LENGTH).double().split(4, 1):
        torch.manual_seed(0)
        columns.append(lifted(q, k, part.expand_as(v).contiguous().requires_grad_()))
    kept = torch.cat(columns, -1) != 0
    assert checkpointed or largest_tensor(*lifted.programs) == 2 * 2 * LENGTH * 4
    assert 0.2 < kept.double().mean() < 0.3
    torch.testing.assert_close(
        ours, with_gradients(lambda q, k, v: (scores(q, k).softmax(-1) * kept * 2) @ v, (q, k, v))
    )


def test_running_statistics_change_once_and_scores_are_still_not_saved():
    def run(compile):
        norm = nn.BatchNorm2d(2).double()
        function = compile(lambda q, k, v: plain(norm(q), k, v))
        return function, (with_gradients(function, leaves()), norm.state_dict())

    (lifted, ours), (_, theirs) = run(Evaluated), run(lambda function: function)
    torch.testing.assert_close(ours, theirs)
    assert largest_tensor(*lifted.programs) == 2 * 2 * LENGTH * 4


def test_a_value_read_before_its_source_changes_is_not_recomputed_after():
    def run(compile):
        state = torch.ones(4, dtype=torch.float64)

        def function(q, k, v):
            out = plain(q * state.exp(), k, v)
            state.add_(1)
            return out

        return with_gradients(compile(function), leaves()), state

    torch.testing.assert_close(run(Evaluated), run(lambda function: function))


def test_values_that_kernels_cannot_hold_are_saved_too():
    def rotated(q, k, v):
        turned = torch.view_as_complex(q.unflatten(-1, (2, 2))) * torch.view_as_complex(k.unflatten(-1, (2, 2)))
        return plain(torch.view_as_real(turned).flatten(-2), k, v)

    lifted = Evaluated(rotated, strict=False)
    torch.testing.assert_close(with_gradients(lifted, leaves()), with_gradients(rotated, leaves()))
    assert largest_tensor(*lifted.programs) == 2 * 2 * LENGTH * 4


def test_the_result_of_attention_may_be_changed_in_place():
    ours, theirs = (with_gradients(lambda *args, f=f: f(*args).mul_(2), leaves()) for f in (Evaluated(plain), plain))
    torch.testing.assert_close(ours, theirs)


def test_an_output_that_eager_does_not_save_may_be_changed_in_place():
    def gradient(function):
        x = torch.linspace(-1, 1, 12, dtype=torch.float64, requires_grad=True)
        first, second = function(x)
        return torch.autograd.grad((first.mul_(2) + second).sum(), x)

    def function(x):
        total = x.view(3, 4).sum(0)
        return total.view(2, 2), (total * 2).cos().view(2, 2)

    torch.testing.assert_close(gradient(Evaluated(function)), gradient(function))


@pytest.mark.parametrize("function", [plain, lambda q, k, v: (q * 2).exp() * 3], ids=["attention", "no input saved"])
def test_double_backward_raises(function):
    args = leaves()
    with pytest.raises(NautilusError, match="double backward"):
        torch.autograd.grad(Evaluated(function)(*args).sum(), args[0], create_graph=True)
