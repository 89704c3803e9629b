"""Models that others wrote, in small random configurations."""

import functools

import pytest
import torch

from nautilus import api
from tests.frontend.lifting import Evaluated

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"input_ids": torch.arange(14).view(2, 7), "attention_mask": torch.tensor([[1] * 7, [0] * 2 + [1] * 5])}
IMAGES = {"pixel_values": torch.randn(2, 3, 16, 16)}
MODELS = {
    "gpt2": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 30}, TOKENS),
    "bert": ({**SIZES, "vocab_size": 30}, TOKENS),
    "llama": ({**SIZES, "num_key_value_heads": 1, "vocab_size": 30}, TOKENS),
    "vit": ({**SIZES, "image_size": 16, "patch_size": 8}, IMAGES),
    "resnet": ({"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, IMAGES),
}
CASES = [(name, kind) for name in MODELS for kind in ("eager", "sdpa") if (name, kind) != ("resnet", "sdpa")]


def built(kind, name, attention, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **MODELS[name][0], **settings)
    return kind.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize(("name", "attention"), CASES)
@torch.no_grad()
def test_models_lift_with_no_fallback(name, attention):
    model, inputs = built(transformers.AutoModel, name, attention), MODELS[name][1]
    lifted = Evaluated(model)
    torch.testing.assert_close(lifted(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert lifted.programs and lifted.fallbacks == []


def generated(model, cache, tokens):
    inputs = {name: tensor.to(model.device) for name, tensor in TOKENS.items()}
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    found = model.generate(
        **inputs, max_new_tokens=tokens, min_new_tokens=tokens, cache_implementation=cache, pad_token_id=0, **settings
    )
    return found.sequences, found.logits


@pytest.mark.parametrize(
    ("name", "attention", "cache", "most_programs"),
    [
        ("llama", "sdpa", "dynamic", 4),
        ("llama", "eager", "static", 2),
        ("gpt2", "eager", "dynamic", 4),
        ("gpt2", "sdpa", "static", 2),
    ],
)
def test_generate_gives_eagers_tokens(name, attention, cache, most_programs):
    model = built(transformers.AutoModelForCausalLM, name, attention, initializer_range=0.3)
    expected = generated(model, cache, 8)
    lifted = Evaluated(model.forward)
    model.forward = functools.wraps(model.forward)(lambda **inputs: lifted(**inputs))
    torch.testing.assert_close(generated(model, cache, 8), expected, rtol=1e-4, atol=1e-4)
    assert 0 < len(lifted.programs) <= most_programs and lifted.fallbacks == []


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "mode"), [("dynamic", "default"), ("static", "reduce-overhead")])
def test_generate_on_a_gpu(cache, mode, monkeypatch):
    monkeypatch.setitem(api._MODES, mode, ("none", api._MODES[mode][1]))  # untuned, to be quick
    model = built(transformers.AutoModelForCausalLM, "llama", "sdpa", initializer_range=0.3).cuda()
    expected = generated(model, cache, 8)
    model.forward = torch.compile(model.forward, backend="nautilus", mode=mode)
    torch.testing.assert_close(generated(model, cache, 8), expected, rtol=1e-4, atol=1e-4)
