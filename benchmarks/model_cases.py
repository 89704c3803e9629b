"""The whole models that speed is judged on, in their published configurations with random weights."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

LLAMA_1B = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 128256, "tie_word_embeddings": True,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
}  # fmt: skip
CACHE_LENGTH, CACHED_TOKENS = 2048, 1024


@dataclass(frozen=True)
class Case:
    """One step of a model. `rewind` takes a cache back to where it was, so that each run does the same work."""

    model: torch.nn.Module
    step: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    rewind: Callable[[], object] = lambda: None


def build(kind: Any, name: str, device: str, dtype: torch.dtype, **settings: Any) -> Any:
    torch.manual_seed(0)
    attention = {} if name == "resnet" else {"attn_implementation": settings.pop("attention", "sdpa")}
    with torch.device(device):
        model = kind.from_config(transformers.AutoConfig.for_model(name, **settings), dtype=dtype, **attention)
    torch.manual_seed(1)  # the inputs are the same for each dtype
    return model.eval().requires_grad_(False)


def noise(*shape: int, device: str, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device=device).bfloat16().to(dtype)


def llama(batch: int, tokens: int, cached: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    """The next token's logits after `tokens` new ones, with `cached` others already in a static cache."""
    length = settings.pop("cache_length", CACHE_LENGTH)
    model = build(transformers.AutoModelForCausalLM, "llama", device, dtype, **LLAMA_1B | settings)
    config = model.config
    cache = transformers.StaticCache(config=config, max_cache_len=length)
    old = noise(batch, config.num_key_value_heads, cached, config.head_dim, device=device, dtype=dtype)
    for layer in range(config.num_hidden_layers):
        cache.update(old, old.flip(-1), layer)
    counters = [layer.cumulative_length for layer in cache.layers]
    starts = [counter.clone() for counter in counters]
    takes = inspect.signature(model.forward).parameters  # the name differs between versions of transformers
    keywords = {"cache" if "cache" in takes else "past_key_values": cache, "logits_to_keep": 1}

    def step(ids: Tensor) -> Tensor:
        return model(ids, **keywords).logits

    ids = torch.randint(config.vocab_size, (batch, tokens), device=device)
    return Case(model, step, (ids,), lambda: torch._foreach_copy_(counters, starts))


def bert(batch: int, tokens: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    model = build(transformers.AutoModel, "bert", device, dtype, **settings)

    def step(ids: Tensor) -> Tensor:
        return model(ids).last_hidden_state

    return Case(model, step, (torch.randint(model.config.vocab_size, (batch, tokens), device=device),))


def classifier(name: str, batch: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    model = build(transformers.AutoModelForImageClassification, name, device, dtype, num_labels=1000, **settings)
    # Untrained, a batch norm multiplies by 0.999995. Fused into a sum, that rounds every tie down.
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.0, torch.Generator(device).manual_seed(2))
    side = getattr(model.config, "image_size", 224)

    def step(pixels: Tensor) -> Tensor:
        return model(pixels).logits

    return Case(model, step, (noise(batch, 3, side, side, device=device, dtype=dtype),))


# Each takes a device, a dtype and changes to the configuration.
CASES: dict[str, Callable[..., Case]] = {
    "decode_b1": partial(llama, 1, 1, CACHED_TOKENS),
    "decode_b8": partial(llama, 8, 1, CACHED_TOKENS),
    "prefill": partial(llama, 1, CACHE_LENGTH, 0),
    "bert": partial(bert, 32, 512),
    "vit": partial(classifier, "vit", 64),
    "resnet": partial(classifier, "resnet", 64),
}


class LinearThen(torch.nn.Module):
    def __init__(self, features: int, epilogue: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.linear, self.epilogue = torch.nn.Linear(features, features), epilogue

    def forward(self, x: Tensor) -> Tensor:
        return self.epilogue(self.linear(x), x)


# Each takes the layer's result and its input.
EPILOGUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": lambda y, x: F.gelu(y),
    "leaky_scale": lambda y, x: F.leaky_relu(y * 1.5, 0.1),
    "silu_residual": lambda y, x: F.silu(y) + x,
    "gate": lambda y, x: torch.sigmoid(y) * x,
    "clamped_mish": lambda y, x: F.mish(y).clamp(-0.25, 1.0),
    "layer_norm": lambda y, x: F.layer_norm(y + x, y.shape[-1:]),
    "log_softmax": lambda y, x: y.log_softmax(-1),
    "mean_tanh": lambda y, x: y.tanh().mean(-1),
}
