"""How a kernel waits for the one before it, and lets the next one start.

With the knob `warm`, one thread pulls in the inputs meanwhile, at the pace of memory, until the wait is over. The next
kernel then starts only as this one's loads end, since its pulls would hold them up.
"""

from nautilus.codegen.cuda.scalars import Writer
from nautilus.codegen.warming import LINE, Pull, pulls
from nautilus.ir.build import const
from nautilus.ir.sizes import ceil_div

FLAG_BYTES, LET_NEXT_START = 4, "let_next_kernel_start();"
BYTES_A_CYCLE, TICK_CYCLES = 1580, 285  # of all of memory, and from one pull to the next


def wait(out: Writer, flag: str, thread_blocks: int) -> None:
    """`flag` is the address of a word of shared memory."""
    if not out.kernel.knobs.get("warm"):
        out.line("await_previous_kernel();", LET_NEXT_START)
        return
    every = pulls(out.survey, out.ranges.bucket, thread_blocks)
    large = [pull for pull in every if not pull.is_small]
    ticks = max(sum(pull.first for pull in large) * LINE * thread_blocks // (BYTES_A_CYCLE * TICK_CYCLES), 1)
    pieces = {pull: int(ceil_div(pull.first, ticks)) for pull in large}
    ticks = max((int(ceil_div(pull.first, piece)) for pull, piece in pieces.items()), default=0)
    cycles = sum(pieces.values()) * LINE * thread_blocks // BYTES_A_CYCLE

    def pulled(pull: Pull, first: str, count: int) -> str:
        return f"pull_lines({out.words.parameter(pull.tensor)}, {out.text(const(pull.lines))}, {first}, {count});"

    out.line(f"if (threadIdx.x == 0) write_shared({flag}, 0);", "__syncthreads();")
    with out.braces("if (threadIdx.x == 0)"):
        out.line(*(pulled(pull, "0", pull.first) for pull in every if pull.is_small))
        with out.braces(f"paced<{ticks}, {cycles}>({flag}, [&](u32 tick)", end=");"):
            out.line(*(pulled(pull, f"tick * {piece}", piece) for pull, piece in pieces.items()))
    out.line("__syncwarp();", "await_previous_kernel();", f"if (threadIdx.x == 32) raise_flag({flag});")
