"""The whole models that speed is judged on, in their published configurations with random weights."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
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
    """One step of a model. `rewind` undoes what steps have changed, so that each timed run does the same work."""

    step: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    rewind: Callable[[], object] = lambda: None


def build(kind: Any, name: str, device: str, dtype: torch.dtype, **settings: Any) -> Any:
    torch.manual_seed(0)
    attention = {} if name == "resnet" else {"attn_implementation": settings.pop("attention", "sdpa")}
    with torch.device(device):
        model = kind.from_config(transformers.AutoConfig.for_model(name, **settings), dtype=dtype, **attention)
    return model.eval().requires_grad_(False)


def llama(batch: int, tokens: int, cached: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    """The next token's logits after `tokens` new ones, with `cached` others already in a static cache."""
    length = settings.pop("cache_length", CACHE_LENGTH)
    model = build(transformers.AutoModelForCausalLM, "llama", device, dtype, **LLAMA_1B | settings)
    config = model.config
    cache = transformers.StaticCache(config=config, max_cache_len=length)
    old = torch.randn(batch, config.num_key_value_heads, cached, config.head_dim, device=device, dtype=dtype)
    takes = inspect.signature(model.forward).parameters  # the names differ between versions of transformers
    keywords = {"cache" if "cache" in takes else "past_key_values": cache, "logits_to_keep": 1}
    if "cache_position" in takes:
        keywords["cache_position"] = torch.arange(cached, cached + tokens, device=device)

    def rewind() -> None:
        cache.reset()
        for layer in range(config.num_hidden_layers):
            cache.update(old, old.flip(-1), layer)

    def step(ids: Tensor) -> Tensor:
        return model(ids, **keywords).logits

    rewind()
    return Case(step, (torch.randint(config.vocab_size, (batch, tokens), device=device),), rewind)


def bert(batch: int, tokens: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    model = build(transformers.AutoModel, "bert", device, dtype, **settings)

    def step(ids: Tensor) -> Tensor:
        return model(ids).last_hidden_state

    return Case(step, (torch.randint(model.config.vocab_size, (batch, tokens), device=device),))


def classifier(name: str, batch: int, device: str, dtype: torch.dtype, **settings: Any) -> Case:
    model = build(transformers.AutoModelForImageClassification, name, device, dtype, num_labels=1000, **settings)
    side = getattr(model.config, "image_size", 224)

    def step(pixels: Tensor) -> Tensor:
        return model(pixels).logits

    return Case(step, (torch.randn(batch, 3, side, side, device=device, dtype=dtype),))


# Each takes a device, a dtype and changes to the configuration.
CASES: dict[str, Callable[..., Case]] = {
    "decode_b1": partial(llama, 1, 1, CACHED_TOKENS),
    "decode_b8": partial(llama, 8, 1, CACHED_TOKENS),
    "prefill": partial(llama, 1, CACHE_LENGTH, 0),
    "bert": partial(bert, 32, 512),
    "vit": partial(classifier, "vit", 64),
    "resnet": partial(classifier, "resnet", 64),
}
