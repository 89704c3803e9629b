"""Functions and knobs that between them take every path of the warpgroup kernels, at ragged sizes."""

from dataclasses import replace

import torch

from benchmarks import suite
from benchmarks.accuracy import judge, widened
from benchmarks.suite import qkv
from benchmarks.workload import Draw
from examples.fp8_linear import fp8_linear
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from tests.schedules.picking import unpruned
from tests.schedules.running import searched, spaces_of

FAST = {"warps": 8, "stages": 2, "turns": 1, "overlap": 2, "lazy": 1, "offsets": 1}
PLAIN = {"warps": 4, "stages": 3, "turns": 0, "overlap": 0, "lazy": 0, "offsets": 0, "run": 0}


def window(q, k, v):
    s = suite.causal(suite.scores(q, k))
    return suite.attend(s.masked_fill(suite.distance(s) >= 150, -torch.inf), v)


def sink_and_window(q, k, v):
    s = suite.causal(suite.scores(q, k))
    return suite.attend(
        s.masked_fill((suite.distance(s) >= 270) & (torch.arange(s.shape[-1], device=s.device) > 3), -torch.inf), v
    )


def chosen_blocks(q, k, v, chosen):
    rows, columns = (torch.arange(x.shape[-2], device=x.device) // 128 for x in (q, k))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, chosen[rows[:, None], columns])


def _with_blocks(d):
    """The first rows see a ragged tile last, the next see nothing, and the last see only the middle."""
    chosen = torch.tensor([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]], dtype=torch.bool, device=d.device)
    return *qkv(1, 2, 2, 300, 400, 32)(d), chosen


def shared_keys_and_values(q, cache):
    return suite.attention(q, cache, cache)


def transposed_product(a, b):
    return (a.T @ b).relu()


def lower_half(a, b):
    return (a @ b.T).tril()


def exact_gelu(a, b):
    return torch.nn.functional.gelu(a @ b.T * 4)


def with_residual(a, b, bias, residual, scale):
    before = torch.nn.functional.linear(a, b, bias)
    return before, before.relu() * scale + residual


def two_layouts(a, b):
    """One result has lines that the copy engine can store, and the other has not."""
    y = a @ b.T
    return y.relu(), torch.empty_strided(y.shape, (208, 1), dtype=y.dtype, device=y.device).copy_(y.tanh())


def wide_product(a, b):
    return (a @ b.T).float() * 0.5


def distances(x, centroids, norms):
    return norms - 2 * (x @ centroids.T).float()


def nearest(x, centroids, norms):
    return tuple(distances(x, centroids, norms).min(-1))


def _growing_logits(d):
    q, k, v = qkv(1, 1, 1, 140, 330, 64)(d)
    return q * 4, k * torch.linspace(0.1, 8, 330, device=k.device, dtype=k.dtype)[:, None], v


def _huge_logits(d):
    """Some warps of a block have rows whose maxima are too large to scale, and some have none."""
    q, k, v = qkv(1, 1, 1, 128, 200, 64)(d)
    return q * torch.logspace(0, 12, 128, device=q.device).to(q.dtype)[:, None], k, v


def _in_fp8(d):
    x, weight = (d.normal(rows, 656).to(torch.float8_e4m3fn) for rows in (200, 136))
    return x, weight, d.uniform(200, 1).bfloat16(), d.uniform(1, 136).bfloat16()


def _in_half(inputs):
    return lambda d: [tensor.half() for tensor in inputs(d)]


def _with_residual(d):
    x, weight = _linear(500, 1096, 328)(d)
    return x, weight.T.contiguous().T, d.normal(328), d.normal(500, 328, dtype=torch.float32), d.normal(500, 1)


def _with_odd_lines(d):
    return *_linear(131, 1096, 203)(d), d.normal(203), d.normal(131, 203), d.normal(131, 1)


def _linear(rows, depth, columns):
    return lambda d: (d.normal(rows, depth), d.weight(columns, depth))


# name: (function, inputs, rows, the other tiles, knobs)
CASES = {
    "global": (suite.attention, _growing_logits, 128, 128, FAST | {"run": 1, "cluster": 2}),
    "global_plain": (suite.attention, _in_half(qkv(1, 2, 2, 70, 150, 32)), 64, 32, PLAIN),
    "causal": (suite.causal_gqa, qkv(1, 2, 1, 300, 300, 128), 128, 128, FAST | {"run": 2, "hold": 1}),
    "huge_logits": (suite.attention, _huge_logits, 128, 64, FAST | {"overlap": 1, "run": 1}),
    "causal_tall": (suite.alibi_attention, qkv(1, 2, 2, 300, 300, 16), 256, 64, FAST | {"run": 1, "longest_first": 1}),
    "empty_parts": (
        suite.causal_attention,
        qkv(1, 1, 1, 520, 520, 128),
        128,
        128,
        FAST | {"run": 1, "stages": 3, "split": 4},
    ),
    "window": (window, qkv(1, 1, 1, 400, 400, 80), 128, 64, FAST | {"run": 1}),
    "gap": (sink_and_window, qkv(1, 1, 1, 800, 800, 32), 128, 64, FAST | {"run": 1}),
    "blocks": (chosen_blocks, _with_blocks, 128, 64, FAST | {"run": 1, "overlap": 1}),
    "sigmoid": (suite.sigmoid_attention, qkv(1, 1, 1, 200, 200, 64), 128, 64, FAST | {"overlap": 0, "run": 2}),
    "two_softmaxes": (
        suite.differential_attention,
        lambda d: [d.normal(1, 1, 200, width) for width in (32, 32, 32, 32, 64)],
        *(128, 64, FAST | {"run": 0}),
    ),
    "decode": (
        suite.decode_gqa,
        qkv(1, 8, 2, 1, 700, 64),
        64,
        64,
        FAST | {"warps": 4, "run": 0, "split": 3, "warm": 1},
    ),
    "one_cache": (
        shared_keys_and_values,
        lambda d: (d.normal(2, 16, 64), d.normal(2, 300, 64)),
        64,
        64,
        FAST | {"warps": 4, "run": 1},
    ),
    "gelu": (
        suite.linear_gelu,
        lambda d: (*_linear(500, 1096, 136)(d), d.normal(136)),
        *(128, 128, FAST | {"stages": 3, "run": 1, "cluster": 2, "warm": 1}),
    ),
    "relay": (with_residual, _with_residual, 128, 192, FAST | {"stages": 3, "run": 1, "cluster": 2, "relay": 1}),
    "relay_narrow": (exact_gelu, _linear(190, 1096, 296), 64, 96, FAST | {"stages": 5, "run": 1, "relay": 1}),
    "pieces": (with_residual, _with_residual, 128, 160, FAST | {"run": 0}),
    "snug": (suite.attention, qkv(1, 1, 1, 130, 280, 112), 128, 144, FAST | {"run": 1, "hold": 1}),
    "three": (suite.causal_attention, qkv(1, 2, 2, 400, 400, 64), 192, 64, FAST | {"warps": 12, "run": 1, "hold": 1}),
    "three_streams": (with_residual, _with_residual, 192, 128, FAST | {"warps": 12, "stages": 4, "run": 1}),
    "odd_lines": (with_residual, _with_odd_lines, 128, 96, FAST | {"run": 1}),
    "odd_and_even": (two_layouts, _linear(200, 1096, 203), 128, 128, FAST | {"run": 1}),
    "erf": (exact_gelu, _linear(70, 1096, 50), 64, 64, PLAIN),
    "transposed": (transposed_product, lambda d: (d.normal(1100, 136), d.weight(1100, 72)), 128, 64, FAST | {"run": 1}),
    "triangle": (lower_half, _linear(200, 1096, 300), 128, 128, FAST | {"stages": 3, "run": 1}),
    "wide_result": (wide_product, _linear(70, 1096, 50), 64, 64, PLAIN),
    "vocabulary": (
        suite.linear_cross_entropy,
        lambda d: (*_linear(200, 1096, 301)(d), d.integers(301, 200)),
        *(128, 128, FAST | {"stages": 3, "run": 1, "cluster": 2}),
    ),
    "two_products": (
        suite.linear_kl,
        lambda d: (*_linear(130, 1040, 150)(d), *_linear(130, 1096, 150)(d)),
        *(128, 128, FAST | {"stages": 3, "run": 1, "narrow": 1}),
    ),
    "walk": (
        suite.indexer_scores,
        lambda d: (d.normal(11, 16, 32), d.normal(300, 32), d.uniform(11, 16)),
        *(256, 128, FAST | {"run": 1, "walk": 4, "hold": 1, "halves": 1}),
    ),
    "fp8": (fp8_linear, _in_fp8, 128, 128, FAST | {"stages": 3, "run": 1, "cluster": 2}),
    "nearest": (
        nearest,
        lambda d: (*_linear(300, 32, 900)(d), d.uniform(900)),
        256,
        96,
        FAST | {"run": 1, "halves": 1},
    ),
}


def scheduled(fn, args, rows, tile, knobs):
    """The first plan, with its CUDA stage forced to these knobs."""
    program, pieces = searched(fn, args, "cuda")

    def forced(stage):
        own = [choice for choice in stage.choices if choice.family.startswith("cuda groups")]
        if not own:
            return stage.choices[0]
        choice = min(
            own, key=lambda c: (("split" in c.knobs) != ("split" in knobs), not any(k[0] == "j" for k in c.knobs))
        )
        tiles = {name: tile for name in choice.knobs if name[0] in "ij"} | {next(iter(choice.knobs)): rows}
        if "relay" in choice.knobs:
            tiles |= {"j0": 64, "relay": 0}
        wanted = {name: value for name, value in knobs.items() if name != "split" or name in choice.knobs}
        return replace(choice, knobs={**choice.knobs, "cluster": 1, "longest_first": 0, "hold": 0, **tiles, **wanted})

    plans = {space: unpruned(space.plans[0], "cuda") for space in spaces_of(pieces)}
    decisions = {s: Decision(plan, tuple(map(forced, plan.stages))) for s, plan in plans.items()}
    schedule = link(program, pieces, decisions)
    assert any("turns" in kernel.knobs for kernel in schedule.kernels)
    return schedule


def assert_matches(fn, inputs, device, schedule_for, load):
    args = inputs(Draw(device, 0))
    schedule = schedule_for(args)
    by_name = dict(zip(fn.__code__.co_varnames, args, strict=False))
    got = load(schedule)(*(by_name[value.name] for value in schedule.inputs))
    wide = [widened(arg) for arg in args]
    ranked = distances(*wide) if fn is nearest else None
    verdict = judge(got, fn(*args), fn(*wide), ranked)
    assert verdict["right"], verdict


def assert_right(name, device, load):
    fn, inputs, *knobs = CASES[name]
    assert_matches(fn, inputs, device, lambda args: scheduled(fn, args, *knobs), load)
