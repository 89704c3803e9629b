"""The machine code that comes out, and that a launch finds what was built ahead."""

import os
import pickle
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import sympy
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from benchmarks import suite
from benchmarks.workload import Draw
from nautilus import codegen, runtime
from nautilus.codegen.triton.building import _has_broken_descriptor
from nautilus.errors import Unsupported
from nautilus.ir.build import apply, fetch
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import Collapse, Enter, Store
from nautilus.schedules.targets import DEFAULT, TARGETS
from nautilus.source import execute
from tests.codegen.machine_code import clobbered_operands
from tests.codegen.programs import BF16, F32, TRUE, ZERO, attention, elementwise, matmul, one_kernel, row_norm
from tests.schedules.picking import unpruned
from tests.schedules.running import best_schedule, searched, spaces_of

N = sympy.Symbol("n", positive=True, integer=True)


def build(program, target=DEFAULT):
    return codegen.build(program.kernels[0], program.bucket, target, listings=True)


def first_loop(ttgir):
    return ttgir[ttgir.index("scf.for") : ttgir.index("scf.yield")]


@pytest.mark.parametrize(("tma", "columns", "order"), [(1, 128, "ijde"), (0, 64, "ijde"), (1, 64, "edji")])
def test_two_chained_dots_build_to_a_pipeline_of_wgmma(tma, columns, order):
    built = build(attention(64, 4096, 128, 128, columns, order, warps=8, stages=3, tma=tma))
    loop = first_loop(built.listings["ttgir"])
    assert built.spill_bytes == 0 and "HGMMA" in built.listings["sass"]
    assert loop.count("ttng.warp_group_dot ") == 2
    assert loop.count("async_tma_copy_global_to_local" if tma else "async_copy_global_to_local") == 2
    # A conversion from one tensor-core layout to another only renames registers.
    assert all(line.count("#mma") == 2 for line in loop.splitlines() if "convert_layout" in line)
    assert not re.search(r"tt\.trans |local_alloc|local_load|local_store", loop)


def test_rows_move_sixteen_bytes_at_a_time():
    sass = build(row_norm(N, 3000, 4096, bucket=Bucket({N: 8192}), warps=8, stream=1)).listings["sass"]
    accesses = re.findall(r"\b(?:LDG|STG)\S*", sass)
    assert len(accesses) == 6 and all(".128" in access for access in accesses)
    assert sum(".EF" in access for access in accesses) == 2


@pytest.mark.parametrize(
    ("op", "instructions"),
    [("exp2", ["MUFU.EX2"]), ("sigmoid", ["FMUL", "MUFU.EX2", "FADD", "MUFU.RCP"]), ("max", ["FMNMX.NAN"])],
)
def test_inner_loop_operators_have_no_fix_ups(op, instructions):
    program = elementwise(128, [F32], lambda i, x: [apply(op, x, 0.5) if op == "max" else apply(op, x)], tile=128)
    assert (
        re.findall(r"\b(?:MUFU|FMUL|FADD|FFMA|FSETP|FSEL|FMNMX)[.\w]*", build(program).listings["sass"]) == instructions
    )


def test_spills_are_counted_and_a_declared_array_is_not_one():
    assert build(elementwise(128, [F32], lambda i, x: [apply("sin", x)], tile=128)).spill_bytes == 0
    squeezed = build(row_norm(4, 8192, 8192, maxnreg=32))
    assert squeezed.registers <= 32 and squeezed.spill_bytes > 0


@pytest.mark.parametrize("name", TARGETS)
def test_each_target(name):
    target = TARGETS[name]
    built = build(matmul(256, 256, 256, (64, 64, 32), tma=int(target.has_tma), stages=2), target)
    assert f".target {name}" in built.listings["ptx"] and "mma" in built.listings["ptx"]
    assert 0 < built.registers <= 255 and built.shared_bytes > 0


def test_what_cannot_be_built_is_unsupported():
    with pytest.raises(Unsupported, match="shared memory"):
        build(matmul(256, 256, 256, (64, 64, 32)), replace(DEFAULT, shared_bytes=1024))
    with pytest.raises(Unsupported, match="fp8e4nv"):
        build(elementwise(64, [torch.float8_e4m3fn], lambda i, x: [x]), TARGETS["sm_80"])


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Triton's own launch path as far as the driver, which only records. CPU tensors stand for the GPU's."""
    seen = SimpleNamespace(hits=[], launches=[])
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def load_binary(binary):
        binary._run = lambda *args: seen.launches.append((binary.hash, *args[:6], *args[9:]))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", load_binary)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: seen.hits.append(event["cache_hit"]))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)

    def load(program):
        module, name = (
            execute(codegen.module_source(program, interpret=True, header="A\nlong\nheader.")),
            codegen.kernel_name(program.kernels[0], program.bucket),
        )
        launcher = getattr(module, name)
        setattr(module, name, lambda device, *args: launcher(torch.device("cuda", 0), *args))
        return getattr(module, program.name)

    seen.load = load
    return seen


def test_a_launch_finds_what_another_process_built(pretend_gpu):
    i, x, out = Axis("i", 8), Tensor("x", (), torch.int64, (), on_host=True), Tensor.dense("out", [8], torch.int64)
    by_value = one_kernel("by_value", [x], [out], {i: 8}, 1, [Enter(i, ZERO), Store(out, i, i * fetch(x, ZERO), TRUE)])
    cases = [
        (attention(2, N, 16, 64, 16, tma=1, stages=2, bucket=Bucket({N: 64})), torch.ones(3, 2, 64, 16, dtype=BF16)),
        (row_norm(2, N, 64, bucket=Bucket({N: 48})), [torch.ones(2, 48, dtype=BF16), torch.ones(48, dtype=BF16)]),
        (by_value, [torch.tensor(1)]),
    ]
    jobs = pickle.dumps([codegen.build_job(program.kernels[0], program.bucket, DEFAULT) for program, _ in cases])
    worker = "import pickle, sys; [job() for job in pickle.load(sys.stdin.buffer)]"
    subprocess.run([sys.executable, "-c", worker], input=jobs, check=True)
    for program, args in cases:
        pretend_gpu.load(program)(*args)
    assert pretend_gpu.hits == [True] * 3


def test_a_launch_finds_it_after_inductor_has_changed_tritons_tools(pretend_gpu, tmp_path, monkeypatch):
    """Workers have their own idea of the tools. A launch that missed their binaries would build each one again."""
    environment = dict(os.environ)
    libdevice = tmp_path / "libdevice.10.bc"
    libdevice.write_bytes(b"another, which this kernel does not link")
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", str(libdevice))
    monkeypatch.setattr(CUDABackend, "hash", lambda _: "the ptxas that this process saw first")
    program = elementwise(64, [BF16], lambda i, x: [x])
    job = pickle.dumps(codegen.build_job(program.kernels[0], program.bucket, DEFAULT))
    worker = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
    subprocess.run([sys.executable, "-c", worker], input=job, env=environment, check=True)
    pretend_gpu.load(program)(torch.ones(64, dtype=BF16))
    assert pretend_gpu.hits == [True]


def test_the_short_launch_path_makes_the_call_that_triton_does(pretend_gpu):
    function = pretend_gpu.load(row_norm(2, N, 64, bucket=Bucket({N: 48})))
    memory = torch.ones(200, dtype=BF16)
    for width, skip in [(48, 0), (48, 1), (47, 0)] * 2:
        function(memory[skip : skip + 2 * width].view(2, width), memory[:width])
    # The short path passes addresses. Each call has an output of its own, so only the inputs' are compared.
    addresses = [[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in call] for call in pretend_gpu.launches]
    calls = [[*call[:-3], *(a % 16 for a in call[-2:-1]), call[-1]] for call in addresses]
    assert calls[:3] == calls[3:] and len({call[0] for call in calls}) == 3


@pytest.mark.gpu
def test_side_streams_and_graph_capture():
    program = matmul(128, 128, 128, (64, 64, 32), tma=1)
    function = runtime.load(codegen.module_source(program), program.name)
    a, b = torch.randint(4, (2, 128, 128), device="cuda").to(BF16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(a, b)[0] for _ in range(2)]
    a.add_(1)
    graph.replay()
    assert all(torch.equal(result, a.float() @ b.float()) for result in results)


def test_a_float32_sum_of_products_stays_off_the_tensor_cores():
    """Triton turns a rank-3 multiply and sum into a dot of its own accord, which must not lose precision."""
    i, r, j = (Axis(name, 32) for name in "irj")
    a, b, out = (Tensor.dense(name, [32, 32], F32) for name in ("a", "b", "out"))
    product = Collapse("sum", r, fetch(a, i * 32 + r) * fetch(b, r * 32 + j))
    body = [*(Enter(axis, ZERO) for axis in (i, r, j)), Store(out, i * 32 + j, product, TRUE)]
    assert "tf32" not in build(one_kernel("exact", [a, b], [out], {i: 32, r: 32, j: 32}, 1, body)).listings["ptx"]


@pytest.mark.parametrize("narrow", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    "use", [lambda x: x.float().sum(-1), lambda x: x.view(torch.uint8) + 3], ids=["values", "bytes"]
)
def test_a_cast_to_fp8_reads_no_undefined_register(narrow, use):
    """ptxas 12.8 puts R1, the stack pointer, for the second byte of a conversion whose bytes enter a paired add."""
    schedule = best_schedule(lambda x: use(x.to(narrow)), torch.empty(3000, 131, device="meta"))
    sass = build(schedule).listings["sass"]
    assert "F2FP.SATFINITE" in sass and not re.search(r", R1\b", sass)


def _with_knobs(fn, args, family, **knobs):
    _, pieces = searched(fn, args)
    stage = spaces_of(pieces)[0].plans[0].stages[0]
    return stage.lower(replace(next(c for c in stage.choices if c.family == family), knobs=knobs))


def test_no_product_runs_on_while_its_operand_is_overwritten():
    workload = suite.WORKLOADS["linear_attention"]
    knobs = {"i1": 64, "i2": 64, "j0": 128, "split": 4, "stages": 4, "tma": 1, "warps": 4}
    family = "triton i1:tiled i2:tiled j0:loop split"
    program = _with_knobs(workload.fn, workload.inputs(Draw("meta", 0)), family, **knobs)
    sass = build(program).listings["sass"]
    assert re.search(r"HGMMA\S* R\d+, R\d+", sass) and clobbered_operands(sass) == []
    assert clobbered_operands(sass.replace("DEPBAR.LE gsb0, 0x0", "DEPBAR.LE gsb0, 0x7"))


def test_products_in_a_tile_that_may_be_skipped_are_awaited():
    def masked(q, k, v, shown):
        return (q @ k.T).masked_fill(~shown, -torch.inf).softmax(-1) @ v

    draw = Draw("meta", 0)
    args = *(draw.normal(512, 64) for _ in range(3)), torch.empty(512, 512, dtype=torch.bool, device="meta")
    stage = unpruned(spaces_of(searched(masked, args)[1])[0].plans[0]).stages[0]
    choice = next(choice for choice in stage.choices if choice.knobs.get("skip") and choice.knobs["i0"] == 64)
    sass = build(stage.lower(choice)).listings["sass"]
    assert re.search(r"HGMMA\S* R\d+, R\d+", sass) and clobbered_operands(sass) == []


def test_a_descriptor_that_ptxas_has_broken_is_seen():
    low = "UIADD3 UR30, UP0, UR6, 0x20, URZ ;\nUIADD3.X UR31, UR6, -0x3ffffff0, URZ, UP0, !UPT ;"
    assert _has_broken_descriptor(f"UMOV UR6, URZ ;\nUSGXT.U32 UR6, UR4, 0xe ;\n{low}")
    assert not _has_broken_descriptor(f"USGXT.U32 UR6, UR4, 0xe ;\nUMOV UR6, URZ ;\n{low}")
