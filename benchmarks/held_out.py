"""More functions from the literature, nearly all new to the compiler: `--suite benchmarks.held_out`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.suite import attend, causal, distance, qkv, scores
from benchmarks.workload import Draw, Workload


def relu_squared_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Hua et al., 2022: the weights of a gated attention unit."""
    return (causal(scores(q, k)).relu().square() / k.shape[-2]).to(v.dtype) @ v


def pointwise_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """HSTU, Zhai et al., 2024: SiLU in place of softmax, with a learned bias for each distance."""
    s = scores(q, k)
    weights = F.silu(s + bias[distance(s).clamp(0, len(bias) - 1)]) / k.shape[-2]
    return weights.tril().to(v.dtype) @ v


def laser_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Duvvuri and Dhillon, 2024: attention over the exponentials of the values."""
    return attend(causal(scores(q, k)), v.exp()).log()


def cosine_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor) -> Tensor:
    """Swin V2, Liu et al., 2022, and nGPT, Loshchilov et al., 2024."""
    return attend((F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).float() * temperature[:, None, None], v)


def signed_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Cog attention, Lv et al., 2024: weights keep the signs of their scores."""
    s = scores(q, k)
    return (s.sign() * causal(s.abs()).softmax(-1)).to(v.dtype) @ v


def power_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gelada et al., 2025: an even power of the scores, normalised."""
    weights = (scores(q, k) ** 4).tril()
    return (weights / (weights.sum(-1, keepdim=True) + 1e-6)).to(v.dtype) @ v


def streaming_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Xiao et al., 2024: the first few keys, and a recent window."""
    s = causal(scores(q, k))
    kept = (distance(s) < k.shape[-2] // 8) | (torch.arange(k.shape[-2], device=k.device) < 4)
    return attend(s.masked_fill(~kept, -torch.inf), v)


def neighbourhood_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Hassani et al., 2023: each pixel sees a square around it."""
    place, side = torch.arange(q.shape[-2], device=q.device), math.isqrt(q.shape[-2])
    near = [(at[:, None] - at).abs() <= 3 for at in (place // side, place % side)]
    return attend(scores(q, k).masked_fill(~(near[0] & near[1]), -torch.inf), v)


def matrix_lstm(q: Tensor, k: Tensor, v: Tensor, forgotten: Tensor, admitted: Tensor) -> Tensor:
    """xLSTM, Beck et al., 2024, in its parallel form. `forgotten` is a running sum of log gates."""
    gates = causal(forgotten[..., None] - forgotten[..., None, :] + admitted[..., None, :])
    top = gates.amax(-1, keepdim=True)
    weights = scores(q, k) * (gates - top).exp()
    return (weights / torch.maximum(weights.sum(-1, keepdim=True).abs(), (-top).exp())).to(v.dtype) @ v


def attention_received(q: Tensor, k: Tensor) -> Tensor:
    """H2O, Zhang et al., 2023: how much weight each key has gathered, by which a cache is pruned."""
    return causal(scores(q, k)).softmax(-1).sum(-2)


def focal_loss(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    """Lin et al., 2017, with the first term of PolyLoss, Leng et al., 2022."""
    log_p = (x @ w.T).float().log_softmax(-1).gather(-1, target[:, None])[:, 0]
    return -((1 - log_p.exp()) ** 2) * log_p + (1 - log_p.exp())


def self_certainty(x: Tensor, w: Tensor) -> Tensor:
    """Kang et al., 2025: the divergence of the uniform distribution from the model's."""
    return -(x @ w.T).float().log_softmax(-1).mean(-1) - math.log(len(w))


def gumbel_sample(x: Tensor, w: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The Gumbel-max trick, straight from the head: a token's score, and the normaliser of its probability."""
    logits = (x @ w.T).float() / 0.8
    return (logits - (-noise.log()).log()).amax(-1), logits.logsumexp(-1)


def supervised_contrastive(z: Tensor, label: Tensor) -> Tensor:
    """Khosla et al., 2020."""
    logits = (z @ z.T).float() / 0.1
    others = distance(logits) != 0
    log_p = logits - logits.masked_fill(~others, -torch.inf).logsumexp(-1, keepdim=True)
    alike = (label[:, None] == label) & others
    return -(log_p * alike).sum(-1) / alike.sum(-1).clamp(min=1)


def hardest_triplets(z: Tensor, label: Tensor) -> Tensor:
    """Hermans et al., 2017: the farthest positive against the nearest negative."""
    apart, alike = 2 - 2 * (z @ z.T).float(), label[:, None] == label
    return F.softplus(apart.masked_fill(~alike, -torch.inf).amax(-1) - apart.masked_fill(alike, torch.inf).amin(-1))


def student_forces(y: Tensor) -> tuple[Tensor, Tensor]:
    """t-SNE, van der Maaten and Hinton, 2008: the repulsion on each point, and its share of the normaliser."""
    apart = y[:, None] - y
    kernel = 1 / (1 + apart.square().sum(-1))
    return (kernel.square()[..., None] * apart).sum(1), kernel.sum(1)


def weight_decomposed(x: Tensor, w: Tensor, magnitude: Tensor) -> Tensor:
    """DoRA, Liu et al., 2024: each row of a weight has its direction and its magnitude apart."""
    return (x @ w.T) * (magnitude / w.float().norm(dim=-1)).to(x.dtype)


def ternary_linear(x: Tensor, w: Tensor) -> Tensor:
    """BitNet b1.58, Ma et al., 2024: activations rounded to 8 bits by row, against weights of -1, 0 and 1."""
    scale = 127 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-5)
    return ((x * scale).round().to(x.dtype) @ w.to(x.dtype).T / scale).to(x.dtype)


def workloads(length: int, vocabulary: int, width: int) -> dict[str, Workload]:
    """At a sequence `length`, with `vocabulary` classes, and `width` features in a model's stream."""
    heads = max(width // 64, 2)
    attention = qkv(1, heads, heads, length, length, min(width, 128))

    def gates(d: Draw) -> tuple[Tensor, ...]:
        return *attention(d), -d.uniform(1, heads, length).cumsum(-1) / 20, d.uniform(1, heads, length)

    def head(d: Draw, rows: int = length) -> tuple[Tensor, Tensor]:
        return d.normal(rows, width), d.weight(vocabulary, width)

    def embedded(d: Draw) -> tuple[Tensor, Tensor]:
        return d.weight(4 * length, min(width, 128)), d.integers(10, 4 * length)

    def ternary(d: Draw) -> tuple[Tensor, Tensor]:
        return d.normal(4, 4 * width), d.integers(3, 8 * width, 4 * width, dtype=torch.int8) - 1

    plain = relu_squared_attention, laser_attention, signed_attention, power_attention, streaming_attention
    cases: list[tuple[str, Callable[..., Any], Callable[[Draw], Any]]] = [
        *(("prefill", fn, attention) for fn in (*plain, neighbourhood_attention)),
        ("prefill", pointwise_attention, lambda d: (*attention(d), d.uniform(length))),
        ("prefill", cosine_attention, lambda d: (*attention(d), 10 * d.uniform(heads))),
        ("prefill", matrix_lstm, gates),
        ("pairwise", attention_received, lambda d: attention(d)[:2]),
        ("gemm", focal_loss, lambda d: (*head(d), d.integers(vocabulary, length))),
        ("gemm", self_certainty, head),
        ("skinny", gumbel_sample, lambda d: (*head(d, 8), d.uniform(8, vocabulary))),
        *(("pairwise", fn, embedded) for fn in (supervised_contrastive, hardest_triplets)),
        ("pairwise", student_forces, lambda d: (d.normal(4 * length, 2, dtype=torch.float32),)),
        ("skinny", weight_decomposed, lambda d: (*head(d, 8), d.uniform(vocabulary))),
        ("skinny", ternary_linear, ternary),
    ]
    return {fn.__name__: Workload(family, fn, inputs) for family, fn, inputs in cases}


WORKLOADS = workloads(4096, 32000, 1024)
