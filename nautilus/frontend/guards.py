"""Guards that Dynamo lacks. Without them it would reuse a graph for a call that the graph gets wrong."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext


def guard_signs_of_zero() -> None:
    """Dynamo compares floats with `==`, to which 0.0 and -0.0 are the same."""
    comparisons = (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH, GuardBuilder.TYPE_MATCH)
    for guard in list(TracingContext.get().guards_context.dynamo_guards):
        if guard.inner_create_fn() in comparisons:
            install_guard(guard.originating_source.make_guard(_same_zeros))


def has_symbolic_negative_zero() -> bool:
    """Whether Dynamo gave a symbol to a float that is -0.0 in this call. Fixing that symbol's value would give 0.0."""
    graph: Any = InstructionTranslator.current_tx().output
    scope = {**_get_closure_vars(), "L": graph.local_scope, "G": graph.global_scope}
    # Dynamo's guards read a source the same way: its name is the expression that finds it.
    return any(repr(eval(name, scope)) == "-0.0" for name in graph.unspec_variable_map)


def _same_zeros(builder: Any, guard: Any) -> None:
    value = builder.get(guard)
    items = enumerate(value) if type(value) in (tuple, list) else ()
    for name, item in ((guard.name, value), *((f"{guard.name}[{at}]", item) for at, item in items)):
        if type(item) is float and item == 0:
            _require(builder, f"___repr({name}) != {repr(-item)!r}", ___repr=repr)


def guard_overlaps(sources: Sequence[Any], changed: Collection[int]) -> None:
    """AOTAutograd orders reads and writes by how the inputs overlap in the first call, and never looks again.

    `sources` are those of the tensor inputs, and `changed` the positions among them that the graph writes to.
    """

    def same_overlaps(builder: Any, _: Any) -> None:
        expected = overlaps([builder.get(source) for source in sources], changed)
        tensors = ", ".join(source.name for source in sources)
        _require(builder, f"___overlaps([{tensors}], {tuple(changed)}) == {expected}", ___overlaps=overlaps)

    if changed and len(sources) > 1:
        install_guard(GlobalStateSource().make_guard(same_overlaps))


def overlaps(tensors: Sequence[torch.Tensor], changed: Collection[int]) -> list[list[tuple[int, int]]]:
    """For the memory of each changed tensor, the positions and offsets of the tensors that overlap in it."""
    storages = list(map(torch._C._storage_address, tensors))  # type: ignore[attr-defined]
    if len(set(storages)) == len(storages):
        return []
    found = []
    for storage in dict.fromkeys(storages[position] for position in changed):
        sharing = [position for position, other in enumerate(storages) if other == storage]
        touching = torch._C._dynamo.guards.compute_overlapping_tensors([tensors[p] for p in sharing], symbolic=False)
        if touching:
            found.append([(sharing[at], int(tensors[sharing[at]].storage_offset())) for at in sorted(touching)])
    return found


def _require(builder: Any, condition: str, **helpers: Any) -> None:
    builder.add_python_lambda_leaf_guard_to_root([condition], [condition], {**_get_closure_vars(), **helpers})
