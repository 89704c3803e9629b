"""The assignment step of k-means: each point's nearest centroid, with no table of distances."""

import torch


def nearest_centroid(points, centroids):
    distances = centroids.float().square().sum(-1) - 2 * (points @ centroids.T).float()
    return distances.argmin(-1)


def get_inputs():
    return [torch.randn(262144, 128, dtype=torch.bfloat16), torch.randn(4096, 128, dtype=torch.bfloat16)]
