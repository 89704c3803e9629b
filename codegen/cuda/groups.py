"""Kernels in which one warp feeds warpgroups: shared memory, the two roles, and a block's loop over its tiles."""

from nautilus.codegen.cuda.arrange import arranged, tiles_last, with_skipping_loops
from nautilus.codegen.cuda.consumer import Consumer
from nautilus.codegen.cuda.forms import Forms
from nautilus.codegen.cuda.frame import Frame
from nautilus.codegen.cuda.layout import ALIGNMENT, GROUP_THREADS, STAGING_SLOTS, WARP_ROWS, WIDEST_SPAN, Layout
from nautilus.codegen.cuda.producer import Producer
from nautilus.codegen.cuda.scalars import Vocabulary, Writer
from nautilus.codegen.cuda.waiting import LET_NEXT_START, wait
from nautilus.codegen.interface import Descriptor
from nautilus.codegen.ranges import Ranges
from nautilus.ir.sizes import Bucket, ceil_div
from nautilus.ir.tile import Kernel

PRODUCER_REGISTERS = 24
PROCESSORS = 132  # sets only the pace at which blocks that persist pull in their inputs


def frame(kernel: Kernel, bucket: Bucket) -> Frame:
    layout = Layout(Ranges(tiles_last(arranged(with_skipping_loops(kernel))), bucket))
    words = Vocabulary(layout.ranges, layout.spreads())
    for ring in layout.distinct_rings:
        ring.name = words.names.fresh(f"{ring.staged.transfer.descriptor.tensor.name}_ring")
    for ring in layout.rings.values():
        ring.name = (ring.owner or ring).name
    producer, consumer = (
        Producer(words, layout),
        Consumer(words, Forms(layout.survey, layout.rings.keys() - layout.also_read), layout),
    )
    producer.write()
    consumer.write()
    out = Writer(words)
    _set_up(out, layout)
    _roles(out, layout, producer, consumer)
    threads = GROUP_THREADS * layout.groups + (GROUP_THREADS if layout.groups > 1 else 32)
    run, definitions = kernel.knobs.get("run", 0), tuple(product.definition for product in consumer.products)
    return Frame(words, out.lines, threads, layout.shared_bytes, max(run, 1), bool(run), definitions=definitions)


def _set_up(out: Writer, layout: Layout) -> None:
    out.line(f"const u32 base = (shared_start() + {ALIGNMENT - 1}) / {ALIGNMENT} * {ALIGNMENT};")
    barriers = layout.barriers_offset
    for ring in layout.distinct_rings:
        out.line(f"{ring.kind} {ring.name}{{base + {ring.offset}, base + {barriers}}};")
        barriers += 16 * ring.slots
    with out.braces("if (threadIdx.x == 0)"):
        out.line(*(f"prefetch_map({name});" for p, name in out.words.parameters.items() if isinstance(p, Descriptor)))
        out.line(
            *(f"{ring.name}.init({layout.sharers * GROUP_THREADS});" for ring in layout.distinct_rings),
            "publish_shared();",
        )
    out.line("cluster_sync();" if layout.cluster > 1 else "__syncthreads();")
    run, blocks = layout.knobs.get("run", 0), layout.ranges.bucket.typical(layout.kernel.blocks)
    wait(out, f"base + {barriers}", min(int(ceil_div(blocks, run)), PROCESSORS) if run else blocks)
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
        if layout.knobs.get("warm"):
            out.line("__syncwarp();", f"if (threadIdx.x % {GROUP_THREADS} == 0) {LET_NEXT_START}")
        out.line(*leave)
    with out.braces("else"):
        out.line(*[f"take_registers<{layout.registers}>();"] * specialised)
        out.line(*out.words.declared_firsts(), *consumer.declared_tables())
        if layout.staged_stores:
            own = f"threadIdx.x / 32 * {STAGING_SLOTS * WARP_ROWS * WIDEST_SPAN}"
            out.line(f"u32 staging = base + {layout.staging_offset} + {own}, stores = 0;")
        out.line(*[f"if (group == {layout.groups - 1}) named_arrive(1, 256);"] * consumer.turns)
        with out.braces(blocks):
            if layout.relays:
                _pass_over(out, layout)
            out.line(*consumer.lines)
        out.line(*["if (lane == 0) copies_have_written();"] * bool(layout.staged_stores), *leave)


def _pass_over(out: Writer, layout: Layout) -> None:
    loop = layout.relayed
    tile = layout.kernel.tiles[loop.axis]
    steps = f"({out.text(loop.stop)} + {tile - 1}) / {tile}"
    with out.braces("if (turn % 2 != group)"):
        out.line(*(f"{ring.name}.pass_over({steps});" for ring in layout.rings.values()), "continue;")
