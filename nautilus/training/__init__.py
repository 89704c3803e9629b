"""From the joint algebra of a forward and a backward pass to two programs, and what the first saves for the second."""

from nautilus.training.chunks import cut_into_chunks
from nautilus.training.expansive import write_out
from nautilus.training.joint import Joint
from nautilus.training.layout import orient_products
from nautilus.training.operands import tidy_operands
from nautilus.training.placement import placed
from nautilus.training.row_sums import drop_vanishing_sums, shorten_row_sums
from nautilus.training.saving import Halves, halves, with_bases

__all__ = ["Halves", "Joint", "split"]


def split(joint: Joint) -> Halves:
    """The two programs. Expansive tensors are in neither: each reduction over one computes it for itself."""
    saved_by_eager = with_bases(joint.steps, (tensor for step in joint.backward for tensor in step.reads))
    joint = write_out(drop_vanishing_sums(joint))
    joint = shorten_row_sums(orient_products(joint))
    joint = cut_into_chunks(tidy_operands(joint))
    return placed(halves(joint, saved_by_eager), joint)
