"""Train GPT-2 small, whose attention is written by hand, and compare it with PyTorch.

python examples/train_gpt2.py                          # train with Nautilus
python examples/train_gpt2.py --compare                # beside eager's loss curve and Inductor's step rate
python examples/train_gpt2.py --text book.txt          # on the bytes of a file, not on made-up tokens
python examples/train_gpt2.py --tiny --compare         # a toy model, which needs no GPU
"""

import argparse
import copy
import gc
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nautilus

FARTHEST_LOSS = 0.02  # how far, relatively, the loss may stray from eager's, averaged over ten steps


@dataclass(frozen=True)
class Config:
    vocabulary: int = 50257
    length: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12


TINY = Config(vocabulary=256, length=80, width=32, heads=2, layers=1)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = (q @ k.mT).float() / math.sqrt(q.shape[-1])
    position = torch.arange(q.shape[-2], device=q.device)
    weights = scores.masked_fill(position[:, None] < position, -math.inf).softmax(-1)
    return weights.to(v.dtype) @ v


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attend: Callable[..., Tensor] = attention
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Parameter(torch.empty(config.length, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.attend)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def corpus(text: Path | None, config: Config) -> Tensor:
    """The bytes of `text`, or else made-up words with Zipf's frequencies, each of which predicts the next token."""
    if text:
        data = text.read_bytes()
        if len(data) <= config.length:
            raise ValueError(f"{text} has {len(data)} bytes, and one sequence needs {config.length + 1}")
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).long()
    words = torch.multinomial(1 / torch.arange(1, config.vocabulary + 1), 1 << 19, replacement=True)
    return torch.stack((words, (7 * words + 3) % config.vocabulary), 1).flatten()


@dataclass(frozen=True)
class Run:
    losses: Tensor
    first_step_s: float
    steps_per_s: float
    peak_bytes: int


def train(model: nn.Module, batches: Tensor) -> Run:
    """One step of AdamW for each batch. The step rate leaves out the first tenth, which has the compilation."""
    device, warm = batches.device, max(len(batches) // 10, 1)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=0.05, total_iters=20)
    inputs, targets = batches[..., :-1].contiguous(), batches[..., 1:].contiguous()

    def now() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    losses, times = [], {0: now()}
    for step in range(1, len(batches) + 1):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(inputs[step - 1].clone(), targets[step - 1].clone())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
        if step in (1, warm, len(batches)):
            times[step] = now()
        if step == warm and batches.is_cuda:
            torch.cuda.reset_peak_memory_stats()
    rate = (len(batches) - warm) / (times[len(batches)] - times[warm])
    peak = torch.cuda.max_memory_allocated() if batches.is_cuda else 0
    return Run(torch.stack(losses).cpu(), times[1] - times[0], rate, peak)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    gpu = torch.cuda.is_available()
    parser.add_argument("--steps", type=int, default=100 if gpu else 3)  # interpreted kernels are slow
    parser.add_argument("--batch", type=int, default=8 if gpu else 1)
    parser.add_argument("--effort", choices=("none", "quick", "full"), default="quick")
    parser.add_argument("--text", type=Path, help="a file whose bytes are the tokens")
    parser.add_argument("--compare", action="store_true", help="also train in eager and, on a GPU, Inductor with SDPA")
    parser.add_argument("--tiny", action="store_true", help="a toy model; with no GPU, the kernels are interpreted")
    options = parser.parse_args(arguments)
    config = TINY if options.tiny else Config()
    if not gpu and not options.tiny:
        parser.error("GPT-2 small needs a CUDA GPU; --tiny runs without one")
    if options.steps < 2 or options.batch < 1:
        parser.error("--steps must be at least 2, and --batch at least 1")
    torch.manual_seed(0)
    try:
        windows = corpus(options.text, config).unfold(0, config.length + 1, 1)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].to("cuda" if gpu else "cpu")
    initial = GPT2(config)

    def with_sdpa(model: GPT2) -> Callable[..., Tensor]:
        model.attend = sdpa
        return torch.compile(model)

    compilers = {"nautilus": lambda model: nautilus.compile(model, effort=options.effort, interpret=not gpu)}
    if options.compare:
        compilers |= {"eager": lambda model: model} | ({"inductor+sdpa": with_sdpa} if gpu else {})
    runs = {}
    for name, compiler in compilers.items():
        run = runs[name] = train(compiler(copy.deepcopy(initial).to(batches.device)), batches)
        memory = f", peak memory {run.peak_bytes / 1e9:.2f} GB" if gpu else ""
        print(f"{name}: first step {run.first_step_s:.1f} s, then {run.steps_per_s:.2f} steps/s{memory}", flush=True)
        gc.collect()
    return report(runs)


def report(runs: dict[str, Run]) -> int:
    """Print the curves and the comparisons, and give 1 if the loss has strayed from eager's."""
    curves = {name: torch.stack([part.mean() for part in run.losses.split(10)]) for name, run in runs.items()}
    print("steps from" + "".join(f"{name:>16}" for name in curves))
    for row, losses in enumerate(zip(*curves.values(), strict=True)):
        print(f"{10 * row + 1:>10}" + "".join(f"{loss:16.4f}" for loss in losses))
    if "inductor+sdpa" in runs:
        print(f"step rate: {runs['nautilus'].steps_per_s / runs['inductor+sdpa'].steps_per_s:.2f}x Inductor with SDPA")
    if "eager" not in runs:
        return 0
    gap = float((curves["nautilus"] / curves["eager"] - 1).abs().max())
    print(f"the loss is at most {gap:.2%} from eager's; {FARTHEST_LOSS:.0%} is allowed")
    return int(not gap <= FARTHEST_LOSS)


if __name__ == "__main__":
    sys.exit(main())
