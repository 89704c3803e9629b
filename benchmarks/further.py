"""Functions from recent papers, beyond those of the main suite: `--suite benchmarks.further`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.suite import attend, causal, decode_gqa, distance, qkv, scores
from benchmarks.workload import Draw, Workload


def softpick(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zuhri et al., 2025: a rectified softmax that needs no sink."""
    s = scores(q, k)
    lifted = torch.where(distance(s) >= 0, s.exp() - 1, 0)
    return (lifted.relu() / (lifted.abs().sum(-1, keepdim=True) + 1e-6)).to(v.dtype) @ v


def sink_attention(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
    """gpt-oss, 2025: each head has a learned logit that takes weight and gives no value."""
    s, sink = causal(scores(q, k)), sink[:, None, None]
    top = torch.maximum(s.amax(-1, keepdim=True), sink)
    weights = (s - top).exp()
    return (weights / (weights.sum(-1, keepdim=True) + (sink - top).exp())).to(v.dtype) @ v


def forgetting_attention(q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> Tensor:
    """Lin et al., 2025. `decay` is the running sum of the logarithms of the forget gates."""
    return attend(causal(scores(q, k) + decay[..., None] - decay[..., None, :]), v)


def scalable_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Nakanishi, 2025: logits grow with the logarithm of the context."""
    seen = torch.arange(1, q.shape[-2] + 1, device=q.device)[:, None]
    return attend(causal(0.43 * seen.log() * scores(q, k)), v)


def gated_attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """Qiu et al., 2025."""
    return attend(causal(scores(q, k)), v) * gate.sigmoid()


def retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Sun et al., 2023, in its parallel form."""
    s = scores(q, k)
    return (s * torch.where(distance(s) >= 0, torch.exp(distance(s) * math.log(0.99)), 0)).to(v.dtype) @ v


def block_diffusion(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Arriola et al., 2025: full attention inside blocks, causal between them."""
    block = torch.arange(q.shape[-2], device=q.device) // 32
    return attend(scores(q, k).masked_fill(block[:, None] < block, -torch.inf), v)


def packed_documents(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
    """Llama 3, 2024: no attention across the documents of a packed sequence."""
    return attend(causal(scores(q, k)).masked_fill(document[:, None] != document, -torch.inf), v)


def paged_decode(q: Tensor, k: Tensor, v: Tensor, pages: Tensor) -> Tensor:
    """Kwon et al., 2023."""
    keys, values = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    return decode_gqa(q, keys, values)


def capped_z_loss(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    """Gemma 2's capped logits, 2024, with label smoothing and PaLM's z-loss."""
    logits = 30 * torch.tanh((x @ w.T).float() / 30)
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1) + 1e-4 * logits.logsumexp(-1).square()


def token_entropy(x: Tensor, w: Tensor) -> Tensor:
    """Cui et al., 2025: the entropy of a policy, at a temperature."""
    log_p = ((x @ w.T).float() / 0.7).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def jensen_shannon(student: Tensor, student_head: Tensor, teacher: Tensor, teacher_head: Tensor) -> Tensor:
    """Agarwal et al., 2024: distillation against the mixture."""
    log_q = (student @ student_head.T).float().log_softmax(-1)
    log_p = (teacher @ teacher_head.T).float().log_softmax(-1)
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def contrastive(images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
    """Inf-CL, Cheng et al., 2024: CLIP's normalisers, over both axes of one matrix."""
    logits = (images @ texts.T).float() * 14.0
    return logits.logsumexp(1), logits.logsumexp(0)


def sigmoid_pairs(images: Tensor, texts: Tensor) -> Tensor:
    """SigLIP, Zhai et al., 2023."""
    logits = (images @ texts.T).float() * 10 - 10
    return -F.logsigmoid(torch.where(distance(logits) == 0, logits, -logits)).sum(-1)


def late_interaction(queries: Tensor, documents: Tensor) -> Tensor:
    """ColPali, Faysse et al., 2024: each query token's best match in each document."""
    return torch.einsum("id,njd->nij", queries, documents).float().amax(-1).sum(-1)


def mean_shift(x: Tensor, y: Tensor) -> Tensor:
    """The step towards the mode of a Gaussian kernel density, as in score-based samplers."""
    squares = x.float().square().sum(-1, keepdim=True) + y.float().square().sum(-1) - 2 * (x @ y.T).float()
    return (-squares / 64).softmax(-1).to(y.dtype) @ y - x


def chamfer(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Both halves of the distance between two clouds of points."""
    squares = (x[:, None] - y).square().sum(-1)
    return squares.amin(1), squares.amin(0)


def dynamic_tanh_geglu(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, scale: Tensor) -> Tensor:
    """Zhu et al., 2025, in place of a norm, before gated int8 weights."""
    x = torch.tanh(0.5 * x) * gain
    return F.gelu(x @ (gate.to(x.dtype) * scale).T) * (x @ (up.to(x.dtype) * scale).T)


def workloads(length: int, vocabulary: int, width: int) -> dict[str, Workload]:
    """At a sequence `length`, with `vocabulary` classes, and `width` features in a model's stream."""
    heads, head = max(width // 64, 2), min(width, 128)
    attention = qkv(1, heads, heads, length, length, head)

    def also(*more: Callable[[Draw], Tensor]) -> Callable[[Draw], Any]:
        return lambda d: (*attention(d), *(draw(d) for draw in more))

    def logits(d: Draw) -> tuple[Tensor, Tensor]:
        return d.normal(length, width), d.weight(vocabulary, width)

    def pairs(d: Draw) -> tuple[Tensor, Tensor]:
        return d.weight(4 * length, width), d.weight(4 * length, width)

    def paged(d: Draw) -> tuple[Tensor, ...]:
        pages = length // 16
        caches = (d.normal(8 * pages, 16, heads // 2, head) for _ in range(2))
        return d.normal(8, 2 * heads, 1, head), *caches, d.integers(8 * pages, 8, pages)

    def quantised(d: Draw) -> tuple[Tensor, ...]:
        weights = (d.integers(256, 8 * width, 4 * width, dtype=torch.uint8).view(torch.int8) for _ in range(2))
        return d.normal(4, 4 * width), d.normal(4 * width), *weights, d.normal(8 * width, 1, std=0.01 / width**0.5)

    cases: list[tuple[str, Callable[..., Any], Callable[[Draw], Any]]] = [
        *(("prefill", fn, attention) for fn in (softpick, scalable_softmax, retention, block_diffusion)),
        ("prefill", sink_attention, also(lambda d: d.uniform(heads))),
        ("prefill", forgetting_attention, also(lambda d: -d.uniform(1, heads, length).cumsum(-1) / 20)),
        ("prefill", gated_attention, also(lambda d: d.normal(1, heads, length, head))),
        ("prefill", packed_documents, also(lambda d: d.integers(6, length).sort().values)),
        ("decode", paged_decode, paged),
        ("skinny", dynamic_tanh_geglu, quantised),
        ("gemm", capped_z_loss, lambda d: (*logits(d), d.integers(vocabulary, length))),
        ("gemm", token_entropy, logits),
        ("gemm", jensen_shannon, lambda d: (*logits(d), *logits(d))),
        *(("pairwise", fn, pairs) for fn in (contrastive, sigmoid_pairs)),
        ("pairwise", late_interaction, lambda d: (d.normal(32, head), d.normal(length // 4, length // 4, head))),
        ("pairwise", mean_shift, lambda d: (d.normal(4 * length, 64), d.normal(4 * length, 64))),
        ("pairwise", chamfer, lambda d: (d.uniform(4 * length, 3), d.uniform(3 * length, 3))),
    ]
    return {fn.__name__: Workload(family, fn, inputs) for family, fn, inputs in cases}


WORKLOADS = workloads(4096, 32000, 1024)
