"""A kernel as CUDA C++, inside the Python that launches it."""

from pathlib import Path

from nautilus.codegen.cuda import groups, warps
from nautilus.codegen.cuda.scalars import header, stored_as
from nautilus.codegen.interface import Descriptor, KernelCode, Parameter
from nautilus.codegen.support import Support
from nautilus.codegen.survey import Survey
from nautilus.codegen.text import comment, identifier, size_source
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import Kernel
from nautilus.source import digest

_SUPPORT = Support((Path(__file__).with_name("launch_support.py"),))


def _declaration(parameter: Parameter, name: str, survey: Survey) -> str:
    if isinstance(parameter, Descriptor):
        return f"MAP {name}"
    if not isinstance(parameter, Tensor):
        return f"const i64 {name} /* {size_source(parameter)} */"
    if parameter.on_host:
        return f"const {'double' if parameter.dtype.is_floating_point else 'i64'} {name}"
    # Not __restrict__: a load through it could move above the wait for the previous kernel.
    return f"{'' if parameter in survey.stored else 'const '}{stored_as(parameter.dtype)}* {name}"


def _kind(parameter: Parameter) -> str:
    if isinstance(parameter, Tensor):
        return "p" if not parameter.on_host else "d" if parameter.dtype.is_floating_point else "q"
    return "m" if isinstance(parameter, Descriptor) else "q"


def generate(kernel: Kernel, bucket: Bucket) -> KernelCode:
    frame = (warps if kernel.knobs.get("warpwise") else groups).frame(kernel, bucket)
    parameters, cluster = frame.words.parameters, kernel.knobs.get("cluster", 1)
    declared = ", ".join(["const int blocks", *(_declaration(p, n, frame.words.survey) for p, n in parameters.items())])
    body = "\n".join(f"  {line}" for line in frame.lines)
    name = f"{identifier(kernel.name)[:64]}_{digest(repr((declared, body, list(parameters), kernel.knobs)))[:8]}"
    head = f"KERNEL({frame.threads}, {frame.resident})" + f" CLUSTER({cluster})" * (cluster > 1)
    text = [*["#define BOUNDED_WAITS"] * kernel.knobs.get("checking", 0), header("hardware"), header("tiles")]
    text += [*frame.definitions, "", f"{head} {name}({declared}) {{\n{body}\n}}\n"]
    settings = {
        "name": name,
        "kinds": "".join(map(_kind, parameters)),
        "threads": frame.threads,
        "shared_bytes": frame.shared_bytes,
        "cluster": cluster,
        "each": frame.each,
        "persistent": frame.persistent,
    }
    lines = [line for note in kernel.notes for line in comment(note)]
    lines += [f"{name} = _CudaKernel(", *(f"    {key}={value!r}," for key, value in settings.items())]
    lines += ["    source=r'''", "\n".join(text) + "''',", ")"]
    return KernelCode(
        name, "\n".join(lines), tuple(parameters), "_tensor_map", _SUPPORT, frozenset(frame.words.aligned)
    )
