"""A gated feed-forward layer on a few tokens, in the `Model` form."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def get_init_inputs():
    return [2048, 8192]


def get_inputs():
    return [torch.randn(8, 2048, dtype=torch.bfloat16)]
