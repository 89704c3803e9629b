"""Sizes, types and layouts that nothing was tuned to, and those of the two papers: `--suite benchmarks.wide`.

The cases take turns at the decorator, the `torch.compile` backend and a kernel file.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from benchmarks import suite
from benchmarks.suite import flex, qkv, sdpa
from benchmarks.workload import Draw, Workload

Inputs = Callable[[Draw], tuple[Tensor, ...]]
Cases = Iterator[tuple[str, Workload]]
WIDTH, WINDOW, CAP, MOST_SCORES = 128, 1024, 50.0, 1 << 27
# name: (query heads, key heads)
KINDS = {"global": (32, 32), "causal": (32, 32), "alibi": (32, 32), "grouped": (64, 8), "softcap": (32, 32),
         "window": (32, 32)}  # fmt: skip


def attention(kind: str, q: Tensor, k: Tensor, v: Tensor, first: int | None = None) -> Tensor:
    """The queries are the last of the sequence, unless they start at `first`."""
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    if kind == "grouped":
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    s = suite.scores(q, k)
    behind = suite.distance(s) + (keys - queries if first is None else first)
    if kind == "alibi":
        s = s - torch.exp2(-8.0 * torch.arange(1, heads + 1, device=q.device) / heads)[:, None, None] * behind
    if kind == "softcap":
        s = CAP * torch.tanh(s / CAP)
    if kind == "window":
        s = s.masked_fill(behind >= WINDOW, -torch.inf)
    return suite.attend(s if kind == "global" else s.masked_fill(behind < 0, -torch.inf), v)


def by_rows(kind: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The same, a few rows at a time, which fits in memory at any length."""
    rows, before = max(MOST_SCORES // (q.shape[0] * q.shape[1] * k.shape[2]), 1), k.shape[2] - q.shape[2]
    return torch.cat([attention(kind, part, k, v, before + n * rows) for n, part in enumerate(q.split(rows, 2))], 2)


def attention_peers(kind: str, queries: int, keys: int) -> dict[str, suite.Library]:
    masked, before = keys if queries > 1 else 0, keys - queries
    if kind == "alibi":
        return flex(masked, score_mod=lambda s, b, h, i, j: s - torch.exp2(-0.25 * (h + 1)) * (i + before - j))
    if kind == "softcap":
        return flex(masked, score_mod=lambda s, b, h, i, j: CAP * torch.tanh(s / CAP))
    if kind == "window" and masked:
        return flex(masked, WINDOW)
    peers = sdpa(is_causal=bool(masked) and kind != "global", enable_gqa=kind == "grouped")
    if kind == "window":
        return {n: partial(on_the_last_keys, build) for n, build in peers.items()}
    return peers


def on_the_last_keys(build: suite.Library) -> Callable[..., Any]:
    run = build()
    return lambda q, k, v: run(q, k[:, :, -WINDOW:], v[:, :, -WINDOW:])


def of_kind(kind: str) -> Callable[..., Tensor]:
    return lambda q, k, v: attention(kind, q, k, v)


def nautilus_paper() -> Cases:
    for (kind, (heads, key_heads)), keys in product(KINDS.items(), (1024, 8192, 32768)):
        for family, batch, queries in (("prefill", max(8192 // keys, 1), keys), ("decode", 65536 // keys, 1)):
            reach = min(keys, WINDOW) if kind == "window" else keys
            seen = queries * keys if kind == "global" else reach * (queries - min(queries, reach) / 2)
            yield (
                f"{family}_{kind}_{keys}",
                Workload(
                    family,
                    of_kind(kind),
                    qkv(batch, heads, key_heads, queries, keys, WIDTH),
                    4 * batch * heads * seen * WIDTH,
                    libraries=attention_peers(kind, queries, keys),
                    reference=partial(by_rows, kind),
                    unread_bytes=4 * batch * key_heads * (keys - reach) * WIDTH * (queries == 1),
                ),
            )


def drawn(*shapes: tuple[int, ...], weights: int = 0, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    """Normal tensors, of which the last `weights` are scaled as weights are."""
    scales = [shape[-1] ** -0.5 if n >= len(shapes) - weights else 1 for n, shape in enumerate(shapes)]
    return lambda d: tuple(d.normal(*shape, std=std, dtype=dtype) for shape, std in zip(shapes, scales, strict=True))


def prism_paper() -> Cases:
    for tokens, width in product((8, 16), (1024, 2048, 4096)):
        x, gain, weight, size = (tokens, width), (width,), (width, width), f"{tokens}x{width}"
        yield f"rmsnorm_linear_{size}", Workload("skinny", suite.rmsnorm_linear, drawn(x, gain, weight, weights=1))
        both = drawn(x, gain, weight, weight, weights=2)
        yield f"rmsnorm_mlp_{size}", Workload("skinny", suite.rmsnorm_swiglu, both)
        yield f"swiglu_{size}", Workload("skinny", suite.swiglu, drawn(x, weight, weight, weights=2))
        heads = (2, 16, tokens, WIDTH), *[(2, 2, width, WIDTH)] * 2
        peers = sdpa(enable_gqa=True)
        yield f"attention_{size}", Workload("decode", suite.decode_gqa, drawn(*heads), libraries=peers)
        normed, peers = drawn(*heads, (WIDTH,), (WIDTH,)), {"cudnn": suite.norm_then_cudnn}
        yield f"qk_norm_{size}", Workload("decode", suite.decode_qk_norm, normed, libraries=peers)


def transposed(inputs: Inputs, first: int, second: int, which: slice = slice(None)) -> Inputs:
    """The same values, with two dimensions of some of the tensors swapped in memory."""

    def swapped(d: Draw) -> tuple[Tensor, ...]:
        tensors = list(inputs(d))
        tensors[which] = (x.transpose(first, second).contiguous().transpose(first, second) for x in tensors[which])
        return tuple(tensors)

    return swapped


def labelled(inputs: Inputs, classes: int, rows: int) -> Inputs:
    return lambda d: (*inputs(d), d.integers(classes, rows))


def other_attention() -> Cases:
    for batch, heads, length, width, dtype in (
        (1, 12, 197, 64, torch.float16),
        (64, 12, 197, 64, torch.bfloat16),
        (4, 20, 1500, 80, torch.float16),
        (3, 24, 2999, 96, torch.bfloat16),
        (2, 8, 3000, 256, torch.bfloat16),
        (8, 8, 1000, 64, torch.float32),
    ):
        inputs = drawn(*[(batch, heads, length, width)] * 3, dtype=dtype)
        flops, size = 4 * batch * heads * length**2 * width, f"{batch}x{heads}x{length}x{width}"
        half = dtype != torch.float32
        peers = [sdpa(is_causal=causal) if half else {} for causal in (False, True)]
        yield f"attn_{size}", Workload("prefill", suite.attention, inputs, flops, libraries=peers[0])
        tokens_first = transposed(inputs, 1, 2)
        yield f"causal_{size}", Workload("prefill", suite.causal_attention, tokens_first, flops / 2, libraries=peers[1])
    for batch, heads, key_heads, length, width in ((1, 28, 4, 777, 128), (5, 40, 8, 3001, 64), (64, 16, 2, 500, 256)):
        inputs = transposed(qkv(batch, heads, key_heads, 1, length, width), 1, 2)
        name = f"decode_{batch}x{heads}x{length}x{width}"
        yield name, Workload("decode", suite.decode_gqa, inputs, libraries=sdpa(enable_gqa=True))


def other_products() -> Cases:
    for rows, depth, columns, dtype in (
        (1, 5120, 13824, torch.float16),
        (3, 1000, 3001, torch.bfloat16),
        (33, 3584, 9472, torch.bfloat16),
        (64, 2304, 5760, torch.float16),
        (4, 2048, 2048, torch.float32),
        (300, 768, 3072, torch.bfloat16),
        (5000, 1280, 5120, torch.float16),
        (2049, 1001, 3003, torch.bfloat16),
        (2048, 3072, 3072, torch.float32),
    ):
        x, weight, size = (rows, depth), (columns, depth), f"{rows}x{depth}x{columns}"
        family, flops = "skinny" if rows <= 64 else "gemm", 2 * rows * depth * columns
        gated = drawn(x, weight, weight, weights=2, dtype=dtype)
        yield f"swiglu_{size}", Workload(family, suite.swiglu, gated, 2 * flops)
        biased = transposed(drawn(x, weight, (columns,), weights=2, dtype=dtype), 0, 1, slice(1, 2))
        yield f"gelu_{size}", Workload(family, suite.linear_gelu, biased, flops)
    for rows, depth, classes in ((100, 512, 32000), (3000, 2048, 32003), (4096, 896, 151936)):
        inputs = labelled(drawn((rows, depth), (classes, depth), weights=1), classes, rows)
        loss = Workload("gemm", suite.linear_cross_entropy, inputs, 2 * rows * depth * classes)
        yield f"loss_{rows}x{depth}x{classes}", loss


def other_rows() -> Cases:
    for rows, width, dtype in (
        (7, 768, torch.float16),
        (64, 151936, torch.float32),
        (5000, 1001, torch.bfloat16),
        (3001, 12288, torch.float16),
        (1 << 20, 24, torch.float32),
    ):
        x, size = (rows, width), f"{rows}x{width}"
        yield f"softmax_{size}", Workload("rows", suite.softmax, drawn(x, dtype=dtype))
        yield f"softmax_by_columns_{size}", Workload("rows", suite.softmax, transposed(drawn(x, dtype=dtype), 0, 1))
        yield f"add_rmsnorm_{size}", Workload("rows", suite.add_rmsnorm, drawn(x, x, (width,), dtype=dtype))
        scored = labelled(drawn(x, dtype=dtype), width, rows)
        yield f"cross_entropy_{size}", Workload("rows", suite.cross_entropy, scored)
        normed = drawn(x, (width,), (width,), dtype=dtype)
        yield f"train_layer_norm_{size}", Workload("training", suite.layer_norm, normed, backward=True)


def other_pairs() -> Cases:
    for points, others, width, dtype in ((1000, 300, 48, torch.float16), (100003, 1000, 96, torch.bfloat16)):
        inputs, flops = drawn((points, width), (others, width), dtype=dtype), 2 * points * others * width
        nearest = Workload("pairwise", suite.nearest_centroid, inputs, flops, ranked=suite.centroid_distances)
        yield f"nearest_{points}x{others}x{width}", nearest
    for points, others, width in ((999, 1501, 2), (5000, 20000, 8)):
        cost = drawn((points, others), (others,), dtype=torch.float32)
        yield f"sinkhorn_step_{points}x{others}", Workload("pairwise", suite.sinkhorn_step, cost)
        clouds = drawn((points, width), (others, width), (others,), dtype=torch.float32)
        yield (
            f"sinkhorn_points_{points}x{others}x{width}",
            Workload("pairwise", suite.sinkhorn_points, clouds, exponentials=points * others),
        )
    for batch, heads, length, width in ((1, 8, 1001, 32), (3, 12, 2500, 128)):
        inputs, size = qkv(batch, heads, heads, length, length, width), f"{batch}x{heads}x{length}x{width}"
        for name, flops in (
            ("linear_attention", 4 * batch * heads * length * width**2),
            ("train_attention", 7 * batch * heads * length**2 * width),
        ):
            yield f"{name}_{size}", replace(suite.WORKLOADS[name], inputs=inputs, matmul_flops=flops)


def workloads() -> dict[str, Workload]:
    groups = nautilus_paper, prism_paper, other_attention, other_products, other_rows, other_pairs
    cases = zip((case for group in groups for case in group()), cycle(("decorator", "backend", "")))
    return {name: replace(workload, way=way or f"{__name__}:{name}") for (name, workload), way in cases}


WORKLOADS = workloads()
