"""The inputs that a kernel pulls into the L2 cache while it waits for the kernel before it to end.

Memory would otherwise idle from that kernel's last load to this one's first. The cache is coherent, so it does no harm
to pull in what the other kernel has yet to write.
"""

from dataclasses import dataclass

from nautilus.codegen.survey import Survey
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket, Size, ceil_div

LINE = 128  # bytes
MOST_BYTES = 6 << 20  # about what memory delivers between two kernels; more holds up the loads of the one that runs
SMALL = 8  # an input with less than this share of the bytes is pulled in whole, and first


@dataclass(frozen=True)
class Pull:
    """Each thread block has an equal share of a tensor's `lines`, and pulls in the `first` few of it."""

    tensor: Tensor
    lines: Size
    first: int
    is_small: bool


def pulls(survey: Survey, bucket: Bucket, thread_blocks: int) -> list[Pull]:
    """One for each input of which the kernel reads the greater part."""
    read = {f.tensor for f in survey.fetches if 2 * bucket.volume(f.offset.free) >= bucket.typical(f.tensor.span)}
    tensors = (tensor for tensor in survey.kernel.tensors if tensor in read and not tensor.on_host)
    lines = {tensor: tensor.span * tensor.dtype.itemsize // LINE for tensor in tensors}
    typical = {tensor: bucket.typical(count) for tensor, count in lines.items()}
    total, found = sum(typical.values()), []
    for tensor, count in typical.items():
        is_small = count * SMALL < total and count * LINE * SMALL < MOST_BYTES
        wanted = count if is_small else min(count, count * MOST_BYTES // LINE // max(total, 1))
        if wanted:
            found.append(Pull(tensor, lines[tensor], int(ceil_div(wanted, max(thread_blocks, 1))), is_small))
    return found
