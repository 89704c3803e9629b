"""A kernel as CUDA C++: shared memory, the two roles, and the loop in which a block takes tile after tile."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nautilus.codegen.cuda.arrange import arranged
from nautilus.codegen.cuda.consumer import Consumer
from nautilus.codegen.cuda.instructions import Product
from nautilus.codegen.cuda.layout import (
    ALIGNMENT,
    GROUP_ROWS,
    GROUP_THREADS,
    STAGING_SLOTS,
    WARP_ROWS,
    WIDEST_SPAN,
    Layout,
)
from nautilus.codegen.cuda.producer import Producer
from nautilus.codegen.cuda.scalars import Signature, Writer, stored_as
from nautilus.codegen.interface import Descriptor, KernelCode, Parameter
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.support import Support
from nautilus.codegen.text import Names, comment, identifier, size_source
from nautilus.errors import Unsupported
from nautilus.ir.expr import Expr, Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import BLOCK, Kernel
from nautilus.source import digest

_SUPPORT = Support((Path(__file__).with_name("launch_support.py"),))
_OWN_NAMES = "r c m n k s x at to bar base blocks block turn group lane chain pairs stores staging changes behind my_row my_column"
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


@cache
def header(name: str) -> str:
    return Path(__file__).with_name(f"{name}.cuh").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Source:
    """`function` needs the two headers and the definitions of `products`. It takes the block count, then `parameters`."""

    name: str
    function: str
    products: tuple[Product, ...]
    parameters: tuple[Parameter, ...]
    threads: int
    shared_bytes: int


def source_of(kernel: Kernel, bucket: Bucket) -> Source:
    layout = Layout(Ranges(arranged(kernel), bucket))
    if not layout.ranges.narrow(BLOCK + 2**20):
        raise Unsupported("the grid has too many blocks")
    # A name with a suffix of ours cannot be a word of C++, so only the headers' words need to be kept clear.
    names = Names([*_OWN_NAMES.split(), *re.findall(r"\w+", header("hardware") + header("tiles")), "operand", "index"])
    for ring in layout.distinct_rings:
        ring.name = names.fresh(f"{ring.staged.transfer.descriptor.tensor.name}_ring")
    signature, variables = Signature(names), dict[Expr, str]({BLOCK: "block"})
    producer, consumer = Producer(layout, signature, variables), Consumer(layout, signature, variables)
    producer.write()
    consumer.write()
    frame = Writer(layout, signature, variables)
    _set_up(frame, layout)
    _roles(frame, layout, producer, consumer)
    declared = ", ".join(["const int blocks", *(_declaration(p, n, layout) for p, n in signature.parameters.items())])
    body = "\n".join(f"  {line}" for line in frame.lines)
    name = (
        f"{identifier(kernel.name)[:64]}_{digest(repr((declared, body, list(signature.parameters), kernel.knobs)))[:8]}"
    )
    threads = GROUP_THREADS * layout.groups + (GROUP_THREADS if layout.groups > 1 else 32)
    cluster = f" CLUSTER({layout.cluster})" if layout.cluster > 1 else ""
    function = f"KERNEL({threads}){cluster} {name}({declared}) {{\n{body}\n}}\n"
    return Source(name, function, tuple(consumer.products), tuple(signature.parameters), threads, layout.shared_bytes)


def _declaration(parameter: Parameter, name: str, layout: Layout) -> str:
    if isinstance(parameter, Descriptor):
        return f"MAP {name}"
    if not isinstance(parameter, Tensor):
        return f"const i64 {name} /* {size_source(parameter)} */"
    if parameter.on_host:
        return f"const {'double' if parameter.dtype.is_floating_point else 'i64'} {name}"
    # Not __restrict__: a load through it could move above the wait for the previous kernel.
    return f"{'' if parameter in layout.survey.stored else 'const '}{stored_as(parameter.dtype)}* {name}"


def _set_up(out: Writer, layout: Layout) -> None:
    out.line(f"const u32 base = (shared_start() + {ALIGNMENT - 1}) / {ALIGNMENT} * {ALIGNMENT};")
    barriers = layout.barriers_offset
    for ring in layout.distinct_rings:
        kind = f"Ring<{ring.slots}, {ring.slot_bytes}, {ring.blocks}, {ring.team}>"
        out.line(f"{kind} {ring.name}{{base + {ring.offset}, base + {barriers}}};")
        barriers += 16 * ring.slots
    with out.braces("if (threadIdx.x == 0)"):
        out.line(
            *(f"prefetch_map({name});" for p, name in out.signature.parameters.items() if isinstance(p, Descriptor))
        )
        out.line(
            *(f"{ring.name}.init({layout.groups * GROUP_THREADS});" for ring in layout.distinct_rings),
            "publish_shared();",
        )
    out.line("cluster_sync();" if layout.cluster > 1 else "__syncthreads();", "follow_previous_kernel();")
    out.line(f"const int group = __shfl_sync(~0u, threadIdx.x / {GROUP_THREADS}, 0), lane = threadIdx.x % 32;")


def _roles(out: Writer, layout: Layout, producer: Producer, consumer: Consumer) -> None:
    run = max(layout.knobs.get("run", 0), 1)
    # Rounds go to and fro over the processors, so that work in order of length is shared evenly.
    place = f"turn / {run} * gridDim.x + (turn / {run} % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x)"
    blocks = (
        f'_Pragma("unroll 1") for (int turn = 0, block; (block = ({place}) * {run} + turn % {run}) < blocks; ++turn)'
    )
    specialised = layout.groups > 1
    leave = ["cluster_sync();  // the other block may still signal this one"] * (layout.cluster > 1)
    with out.braces(f"if (group == {layout.groups})"):
        out.line(*[f"give_registers<{PRODUCER_REGISTERS}>();"] * specialised, "u32 bar;")
        with out.braces(f"if (threadIdx.x % {GROUP_THREADS} == 0) {blocks}"):
            out.line(*producer.lines)
        out.line(*leave)
    with out.braces("else"):
        out.line(*[f"take_registers<{CONSUMER_REGISTERS}>();"] * specialised)
        rows = f"group * {GROUP_ROWS * layout.row_blocks} + threadIdx.x / 32 % 4 * {WARP_ROWS} + lane / 4"
        out.line(f"const int my_row = {rows}, my_column = lane % 4 * 2;")
        if layout.staged_stores:
            own = f"threadIdx.x / 32 * {STAGING_SLOTS * WARP_ROWS * WIDEST_SPAN}"
            out.line(f"u32 staging = base + {layout.staging_offset} + {own}, stores = 0;")
        out.line(*["if (group == 1) named_arrive(1, 256);"] * consumer.turns)
        with out.braces(blocks):
            out.line(*consumer.lines)
        out.line(*["if (lane == 0) copies_have_written();"] * bool(layout.staged_stores), *leave)


def _kind(parameter: Parameter) -> str:
    if isinstance(parameter, Tensor):
        return "p" if not parameter.on_host else "d" if parameter.dtype.is_floating_point else "q"
    return "m" if isinstance(parameter, Descriptor) else "q"


def generate(kernel: Kernel, bucket: Bucket) -> KernelCode:
    source = source_of(kernel, bucket)
    checking = "#define BOUNDED_WAITS\n" if kernel.knobs.get("checking") else ""
    text = "\n".join(
        [checking + header("hardware"), header("tiles"), *(p.definition for p in source.products), "", source.function]
    )
    settings = {
        "name": source.name,
        "kinds": "".join(map(_kind, source.parameters)),
        "threads": source.threads,
        "shared_bytes": source.shared_bytes,
        "cluster": kernel.knobs.get("cluster", 1),
        "run": kernel.knobs.get("run", 0),
    }
    lines = [line for note in kernel.notes for line in comment(note)]
    lines += [f"{source.name} = _CudaKernel(", *(f"    {key}={value!r}," for key, value in settings.items())]
    lines += [f"    source=r'''\n{text}''',", ")"]
    return KernelCode(source.name, "\n".join(lines), source.parameters, "_tensor_map", _SUPPORT)
