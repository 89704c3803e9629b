"""A compiled model under PyTorch's own data parallelism, in two processes on gloo over loopback."""

import copy
import os
from datetime import timedelta

import torch
from torch import distributed, multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nautilus
from nautilus import pipeline
from tests.training.gradients import evaluating
from tests.training.test_algebra import LENGTH, plain

RANKS = 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)
        self.shift = nn.Parameter(torch.zeros(1 << 18))  # it fills a bucket

    def forward(self, x):
        return x + plain(*self.qkv(x + self.shift[:4]).chunk(3, -1))


def trained(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        model(batch).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    pipeline.compile_program = evaluating
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, rank)
    torch.manual_seed(0)
    initial, batches = nn.Sequential(Layer(), Layer()), torch.randn(2, RANKS, LENGTH, 4)
    expected, own = trained(copy.deepcopy(initial), batches), batches[:, rank : rank + 1].clone()

    def compiled_layers():
        model = copy.deepcopy(initial)
        for layer in model:
            layer.forward = nautilus.compile(layer.forward, interpret=True, strict=True)
        return model

    torch.testing.assert_close(trained(nn.parallel.DistributedDataParallel(compiled_layers()), own), expected)

    # Dynamo cuts this one at each bucket of gradients.
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(initial), bucket_cap_mb=1)
    torch.testing.assert_close(trained(nautilus.compile(wrapped, interpret=True), own), expected)

    sharded, mesh = compiled_layers(), init_device_mesh("cpu", (RANKS,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(trained(sharded, own), expected)
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_train_as_one_eager_process_does(tmp_path):
    multiprocessing.spawn(rank_main, (tmp_path,), RANKS)
