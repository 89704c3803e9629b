"""Optimal transport in the log domain. The loop is searched once, and each iteration reads the costs once."""

import torch


def sinkhorn(cost, iterations=100, epsilon=1e-4):
    g = torch.zeros_like(cost[0])
    for _ in range(iterations):
        f = -epsilon * torch.logsumexp((g - cost) / epsilon, 1)
        g = -epsilon * torch.logsumexp((f[:, None] - cost) / epsilon, 0)
    return f, g


def get_inputs():
    return [torch.rand(8192, 8192)]
