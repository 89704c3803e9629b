"""A language model's loss, from the hidden states. The logits need never be stored."""

import torch
import torch.nn.functional as F


def linear_cross_entropy(hidden, head, target):
    return F.cross_entropy((hidden @ head.T).float(), target, reduction="none")


def get_inputs():
    hidden = torch.randn(8192, 768, dtype=torch.bfloat16)
    head = torch.randn(50257, 768, dtype=torch.bfloat16) * 768**-0.5
    return [hidden, head, torch.randint(50257, (8192,))]
