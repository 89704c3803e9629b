"""Models that others wrote, in small random configurations."""

import pytest
import torch

from tests.frontend.lifting import Evaluated

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"input_ids": torch.arange(14).view(2, 7), "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2])}
IMAGES = {"pixel_values": torch.randn(2, 3, 16, 16)}
MODELS = {
    "gpt2": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 30}, TOKENS),
    "bert": ({**SIZES, "vocab_size": 30}, TOKENS),
    "llama": ({**SIZES, "num_key_value_heads": 1, "vocab_size": 30}, TOKENS),
    "vit": ({**SIZES, "image_size": 16, "patch_size": 8}, IMAGES),
    "resnet": ({"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, IMAGES),
}
CASES = [(name, kind) for name in MODELS for kind in ("eager", "sdpa") if (name, kind) != ("resnet", "sdpa")]


@pytest.mark.parametrize(("name", "attention"), CASES)
@torch.no_grad()
def test_models_lift_with_no_fallback(name, attention):
    sizes, inputs = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    lifted = Evaluated(model)
    torch.testing.assert_close(lifted(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert lifted.programs and lifted.fallbacks == []
