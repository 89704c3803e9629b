"""Published models with their real weights, in float32, held against eager. It downloads about 1.5 GB.

    python -m tests.frontend.pretrained [--runner gpu|interpreter|stages] [NAME ...]

`gpu` runs the generated kernels. With no GPU, `interpreter` runs generated Triton kernels with larger tiles, and
`stages` evaluates the algebra of each kernel as it was cut and rewritten.
"""

import argparse
import functools
import sys
import time

import torch
import transformers

from nautilus import pipeline
from nautilus.options import Options
from tests.frontend.lifting import Evaluated
from tests.frontend.scheduling import Interpreted, Staged

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "resnet": ("microsoft/resnet-50", transformers.AutoModelForImageClassification),
}
PROMPT, NEW_TOKENS, MOST_ERROR = "The capital of France is", 4, 1e-4


class OnGpu(Evaluated):
    def runnable(self, program):
        return pipeline.compile_program(program, Options(effort="none"), [])


RUNNERS = {"gpu": OnGpu, "interpreter": Interpreted, "stages": Staged}


def inputs_for(repository, model):
    if model.main_input_name == "pixel_values":
        coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bilinear").to(model.device)}
    return transformers.AutoTokenizer.from_pretrained(repository)(PROMPT, return_tensors="pt").to(model.device)


def logits_of(model, inputs, cache):
    if cache is None:
        return model(**inputs).logits
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    found = model.generate(**inputs, max_new_tokens=NEW_TOKENS, cache_implementation=cache, pad_token_id=0, **settings)
    return torch.stack(found.logits)


def compare(model, inputs, cache, runner):
    """The relative error of the logits, whether the same ones are largest, and what fell back to PyTorch."""
    expected, compiled = logits_of(model, inputs, cache), runner(model.forward)
    model.forward = functools.wraps(model.forward)(lambda *args, **kwargs: compiled(*args, **kwargs))
    try:
        got = logits_of(model, inputs, cache)
    finally:
        del model.forward
    assert compiled.programs
    error = float((got - expected).norm() / expected.norm())
    return error, torch.equal(got.argmax(-1), expected.argmax(-1)), compiled.fallbacks


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--runner", choices=RUNNERS, default="gpu" if torch.cuda.is_available() else "stages")
    options, failed = parser.parse_args(), False
    for name in set(options.names) - MODELS.keys():
        parser.error(f"unknown model {name!r}; the models are {', '.join(MODELS)}")
    torch.backends.cudnn.allow_tf32 = False
    for name in options.names or MODELS:
        repository, kind = MODELS[name]
        for attention in ("eager",) if name == "resnet" else ("eager", "sdpa"):
            model = kind.from_pretrained(repository, dtype=torch.float32, attn_implementation=attention)
            inputs = inputs_for(repository, model.to("cuda" if options.runner == "gpu" else "cpu"))
            for cache in ("static", "dynamic") if kind is transformers.AutoModelForCausalLM else (None,):
                began = time.perf_counter()
                error, same, fallbacks = compare(model, inputs, cache, RUNNERS[options.runner])
                right = error <= MOST_ERROR and same and not fallbacks
                failed |= not right
                what = f"{name}, {attention} attention" + (f", {cache} cache" if cache else "")
                found = f"error {error:.1e}, same picks {same}, fallbacks {fallbacks}"
                print(
                    "right" if right else "WRONG", f"{what}: {found} ({time.perf_counter() - began:.0f} s)", flush=True
                )
    sys.exit(failed)


if __name__ == "__main__":
    main()
