"""What a random program may return: its value in float64, give or take what rounding can do to it.

That is measured by running it again with noise, of the size of eager's roundings, on each step's operands and result.
Nothing of Nautilus takes part.
"""

import torch

from tests.fuzz.programs import namespace

NOISY_RUNS, SLACK = 4, 8
NOISE = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-21, torch.float64: 2**-48}


def _run(program, names, before=lambda step, value: value, after=lambda step, value: value):
    values = dict(zip(program.inputs, program.arguments(), strict=True))
    for step in program.steps:
        operands = {name: before(step, values[name]) for name in step.operands}
        values[step.name] = after(step, eval(step.code, names, operands))
    return values


def _in_float64(program, eager, generator=None):
    def noisy(step, value, least):
        if not value.is_floating_point():
            return value
        if generator is None or not step.rounds:
            return value.double()
        size = min(NOISE.get(eager[step.name].dtype, 0), least)
        return value.double() * (1 + size * torch.randn(value.shape, generator=generator, dtype=torch.float64))

    names = namespace() | dict.fromkeys(("bf16", "f16", "f32"), torch.float64)
    accumulated = NOISE[torch.float32]  # sums of narrower types are held in float32
    return _run(program, names, lambda s, v: noisy(s, v, accumulated), lambda s, v: noisy(s, v, 1))


class Oracle:
    def __init__(self, program):
        eager, generator = _run(program, namespace()), torch.Generator().manual_seed(0)
        exact = _in_float64(program, eager)
        noisy = [_in_float64(program, eager, generator) for _ in range(NOISY_RUNS)]
        self.expected = {name: (eager[name], exact[name], [run[name] for run in noisy]) for name in program.outputs}
        # A NaN under a mask need not reach the result: one that a bias or a weight lets by, or one times a hidden 0.
        masks = any(word in program.source for word in ("where", "masked_fill", "tril", "triu", "pad"))
        specials = any(recipe.values in ("nan", "hidden") for recipe in program.inputs.values())
        self.may_drop_nans = "# mask" in program.source or (masks and specials)

    def complaint(self, results, rounded=True):
        """What is wrong with `results`, or None. Unless `rounded`, floating results are in float64."""
        for got, (name, (eager, exact, noisy)) in zip(results, self.expected.items(), strict=True):
            dtype = eager.dtype if rounded or not eager.is_floating_point() else got.dtype
            if (got.shape, got.dtype) != (eager.shape, dtype):
                return f"{name} is {got.dtype}{list(got.shape)}, not {eager.dtype}{list(eager.shape)}"
            got = got.cpu()
            wrong = self._wrong(got.double(), eager, exact, noisy) if eager.is_floating_point() else got != eager
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                values = f"is {got[at].item()}, eager gives {eager[at].item()} and float64 {exact[at].item()}"
                return f"{name}{list(at)} {values} ({int(wrong.sum())} of {wrong.numel()} are wrong)"
        return None

    def _wrong(self, got, eager, exact, noisy):
        limits, known = torch.finfo(eager.dtype), torch.stack([exact, eager.double(), *noisy])
        finite = (known.abs() <= limits.max).all(0)
        spread = (known - exact).abs().amax(0)
        moved = spread[finite & (spread > 0)]
        allowed = SLACK * (spread + moved.median() + limits.smallest_normal) if len(moved) else 0
        too_far = finite & ~((got - exact).abs() <= allowed)
        if self.may_drop_nans:
            return too_far
        return too_far | (~known.isfinite().any(0) & got.isfinite())
