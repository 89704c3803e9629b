"""When a graph can be called without AOTAutograd's wrapper, which takes a quarter of the time of a small call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from nautilus.frontend.capture import positions


def needs_no_wrapper(graph: fx.GraphModule, examples: Sequence[Any]) -> bool:
    """Whether the inference graph being compiled takes Dynamo's inputs as they are, and only makes new tensors."""
    facts: Any = TracingContext.get().fw_metadata
    inputs = graph.graph.find_nodes(op="placeholder")
    return (
        list(positions(graph).values()) == list(range(len(examples)))
        and len(inputs) == len(examples)
        and all(type(example) in (torch.Tensor, torch.nn.Parameter, FakeTensor) for example in examples)
        and not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type == OutputType.non_alias for info in facts.output_info)
        and not (facts.dynamic_outputs or facts.num_intermediate_bases)
        and all(isinstance(output, PlainTensorMeta) for output in facts.subclass_fw_graph_out_meta)
        # The wrapper would turn gradients and autocast off, or leave gradients as the function set them.
        and not (torch.is_grad_enabled() and any(example.requires_grad for example in examples))
        and not torch._C._is_any_autocast_enabled()
        and facts.grad_enabled_mutation is None
    )
