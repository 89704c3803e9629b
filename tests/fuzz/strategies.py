"""Drawing programs. Each move takes the latest value further, and runs in eager at once to learn shapes and types.

A step that jumps (a comparison, `floor`, an index) is only given values that no rounding has touched, so that every
program has one right answer up to rounding.
"""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.fuzz.programs import Input, Program, Step, namespace

SHORT, LONG = (2, 3, 5, 7, 8, 16, 17, 32, 1, 1, 4, 6, 13, 16, 24, 0), (67, 72, 131, 136, 37, 64, 257, 521)
MOST_ELEMENTS = 40_000
FLOATS = (torch.float32,) * 4 + (torch.bfloat16,) * 3 + (torch.float16, torch.float64)
INTEGERS = {torch.int64: (-50, 50), torch.int32: (-50, 50), torch.int8: (-128, 128), torch.uint8: (0, 256)}
VALUES = ("normal",) * 6 + ("offset", "sunken", "negative", "wide", "rising", "ties", "nan", "hidden")
LAYOUTS = ("dense",) * 6 + ("transposed", "gapped", "misaligned", "expanded")

SMOOTH = (
    "{x} * 0.3", "{x} * -1.7", "{x} / 3", "{x} + 1.5", "2 - {x}", "{x}.square()", "{x}.tanh()", "{x}.sigmoid()",
    "F.silu({x})", "F.gelu({x})", "F.softplus({x})", "{x}.erf()", "{x}.clamp(-9, 4).exp()", "{x}.abs().log1p()",
    "({x}.abs() + 1).rsqrt()", "({x}.abs() + 0.5).sqrt()", "({x}.abs() + 1) ** 1.5", "{x}.clamp(-4, 4).sin()",
    "{x}.to(f32)", "{x}.to(bf16)", "{x}.to(f16)", "{x}.to(f64)",
)  # fmt: skip
SELECTING = ("-{x}", "{x}.abs()", "{x}.relu()", "{x}.clamp(-0.5, 2)")
JUMPING = ("{x}.floor()", "{x}.round()", "{x}.sign()", "{x} > 0.5", "{x}.isnan()", "{x}.nan_to_num(0, 9, -9).long()")
SINGULAR = ("{x}.log()", "{x}.reciprocal()", "{x}.sqrt()")
INTEGRAL = (
    "{x} // 3", "{x} // -4", "{x} % 5", "{x} % -3", "{x} * 37", "{x} + 100", "-{x}", "{x} >> 2", "{x} & 15", "~{x}",
    "{x}.abs()", "{x}.long() * 100_000_007", "{x}.to(torch.int8)", "{x}.int()", "{x} > 3", "{x}.clamp(1, 9)",
    "torch.div({x}, 7, rounding_mode='trunc')", "{x}.fmod(6)",
)  # fmt: skip
SUMS = ("{x}.sum({d}{k})",) * 3 + ("{x}.mean({d}{k})", "{x}.logsumexp({d}{k})", "{x}.norm(2, {d}{k})")
SUMS += ("{x}.var({d}{k}, correction=0)", "{x}.std({d}{k}, correction=0)", "(1 + {x}.tanh() / 16).prod({d}{k})")
NORMALISERS = ("{x}.softmax({d})",) * 3 + ("{x}.log_softmax({d})", "F.normalize({x}, dim={d}, eps=0.01)")
NORMALISERS += ("F.layer_norm({x}, {x}.shape[-1:], eps=0.01)", "F.rms_norm({x}, {x}.shape[-1:], eps=0.01)")
POSITIONAL = (
    "{j} <= {i}", "{j} <= {i} + {n}", "{j} > {i} - {n}", "({j} <= {i}) & ({i} - {j} < {n})", "({i} - {j}).abs() <= {n}",
    "({j} <= {i}) | ({j} < {n})", "{j} // {n} == {i} // {n}", "{j} // {n} <= {i} // {n}", "({i} + {j}) % 3 != 0",
    "2 * {j} >= 3 * {i} - {n}", "{j} + {i} >= {n}", "~(({j} > {i} + {n}) | ({j} < 2))", "{j} == {i} * {n}",
    "({j} < 2) | (({i} - {j}).abs() < {n})", "{j} // 64 % 2 == {i} // 64 % 2",
)  # fmt: skip


@dataclass(frozen=True)
class Value:
    name: str
    tensor: torch.Tensor
    exact: bool

    def __format__(self, _):
        return self.name

    @property
    def shape(self):
        return tuple(self.tensor.shape)

    @property
    def floating(self):
        return self.tensor.is_floating_point()


class Builder:
    def __init__(self, draw):
        self.draw, self.names = draw, namespace()
        self.inputs, self.steps, self.values = {}, [], {}
        self.seed = draw(st.integers(0, 2**16))

    def pick(self, *options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def size(self, beside=1):
        """A size for a dimension that has `beside` elements at each index."""
        return self.pick(*(n for n in self.pick(SHORT, LONG) + SHORT[:2] if n * beside <= MOST_ELEMENTS or n == 2))

    def dim(self, x):
        return self.pick(-1, -1, *range(-len(x.shape), 0))

    def input(self, shape, dtype, values=None):
        values = values or (self.pick(*VALUES) if dtype.is_floating_point else INTEGERS.get(dtype, (0, 2)))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = Input(tuple(shape), dtype, values, self.pick(*LAYOUTS), self.seed + len(self.inputs))
        self.values[name] = Value(name, self.inputs[name].make(), True)
        return self.values[name]

    def let(self, code, rounds=True):
        name = f"t{len(self.steps)}"
        tensor = eval(code, self.names, {name: value.tensor for name, value in self.values.items()})
        step = Step(name, code, rounds and tensor.is_floating_point())
        self.steps.append(step)
        self.values[name] = Value(name, tensor, not step.rounds and all(self.values[n].exact for n in step.operands))
        return self.values[name]

    def floats(self, x):
        return x if x.floating else self.let(f"{x}.to(f32)")

    def numbers(self, x):
        return self.let(f"{x}.int()") if x.tensor.dtype == torch.bool else x

    def matrix(self, x):
        x = self.floats(x)
        return x if len(x.shape) > 1 else self.let(f"{x}.reshape(1, {x.tensor.numel()})", False)

    def partner(self, x):
        """An earlier value or a new input that broadcasts to `x`."""
        fitting = [
            y
            for y in self.values.values()
            if y is not x
            and y.floating == x.floating
            and y.tensor.dtype != torch.bool
            and _broadcasts(y.shape, x.shape)
        ]
        if fitting and self.pick(True, False):
            return self.pick(*fitting)
        shape = [self.pick(n, n, 1) for n in x.shape][self.pick(0, 0, 1) :]
        return self.input(
            shape, self.pick(x.tensor.dtype, x.tensor.dtype, torch.float32 if x.floating else torch.int64)
        )

    def unary(self, x):
        if not x.floating:
            return self.let(self.pick(*INTEGRAL, "{x} / 7").format(x=self.numbers(x)))
        code = self.pick(*SMOOTH, *SELECTING, *(JUMPING + SINGULAR if x.exact else ()))
        return self.let(code.format(x=x), code in SMOOTH + SINGULAR)

    def binary(self, x):
        x = self.numbers(x)
        own = ("{x} / ({y}.abs() + 1)",) if x.floating else ("{x} // ({y} % 5 + 1)", "{x} ^ {y}", "{x} < {y}")
        code = self.pick("{x} * {y}", "{x} + {y}", "{x} - {y}", "{y} - {x}", "torch.maximum({x}, {y})", *own)
        return self.let(code.format(x=x, y=self.partner(x)))

    def reduction(self, x):
        x, d, k = self.numbers(x), self.dim(x), self.pick("", ", keepdim=True")
        if not x.shape or (x.floating and (0 in x.shape or self.pick(True, False))):
            return self.let(self.pick(*SUMS).format(x=self.floats(x), d=d, k=k))
        if 0 in x.shape:
            return self.let(f"{x}.sum({d}{k})")
        # Among rounded scores any index near the best is right, so the score that it picks is what counts.
        choices = ["{x}.amax({d}{k})", "{x}.amin({d}{k})", "{x}.gather({d}, {x}.argmax({d}, keepdim=True))"]
        if x.exact:
            choices += ["{x}.argmax({d}{k})", "{x}.min({d}{k}).indices", "({x} > 1).any({d}{k})", "({x} > 0).sum({d})"]
        return self.let(self.pick(*choices, *["{x}.sum({d}{k})"] * (not x.floating)).format(x=x, d=d, k=k), False)

    def normaliser(self, x):
        x = self.matrix(x)
        return self.let(self.pick(*NORMALISERS).format(x=x, d=self.dim(x)))

    def dependent(self, x):
        """A reduction of something that needs an earlier reduction along the same axis."""
        x = self.matrix(x)
        d = self.dim(x)
        first = "mean" if 0 in x.shape else self.pick("amax", "amax", "mean", "amin")
        centre = self.let(f"{x}.{first}({d}, keepdim=True)", first == "mean")
        y = self.let(f"{centre} - {x}" if first == "amin" else f"{x} - {centre}")
        powers = ("{y}.exp()", "({y} * 0.7).exp()", "{y}.exp2()", "{y}.exp() * {y}") * (first != "mean")
        term = self.let(self.pick(*powers, "{y}.square()", "{y} ** 3", "{y}.abs()", "{y}").format(y=y))
        weighted = self.pick(lambda t: t, self.binary, self.mask)(term)
        total = self.let(f"{weighted}.sum({d}, keepdim=True)")
        return self.let(f"{term} / ({total}.abs() + 0.125)") if self.pick(False, True) else total

    def scan(self, x):
        """A scan or a selection of the best, which may run from the end or be read one place back."""
        x = self.numbers(self.pick(lambda t: t, self.matrix)(x))
        if not x.shape or 0 in x.shape:
            return self.view(x)
        d = self.dim(x)
        n, choices = x.shape[d], ["{x}.cumsum({d})"] * 2 + ["{x}.cummax({d}).values", "{x}.cummin({d}).values"]
        choices += ["(1 + {x}.tanh() / 16).cumprod({d})", "{x}.logcumsumexp({d})"] * x.floating
        if x.tensor.element_size() <= 4:
            choices += ["{x}.sort({d}).values", f"{{x}}.topk({min(n, 3)}, {{d}}).values"]
            choices += ["{x}.median({d}, keepdim=True).values"] * (n <= 512)
        code, way = self.pick(*choices), self.pick("forwards", "backwards", "late")
        x = self.let(f"{x}.flip({d})", False) if way == "backwards" else x
        y = self.let(code.format(x=x, d=d), not code.endswith("values"))
        late = f"torch.cat([{x}.narrow({d}, 0, 1), {y}.narrow({d}, 0, {y.shape[d] - 1})], {d})"
        return y if way == "forwards" else self.let(f"{y}.flip({d})" if way == "backwards" else late, False)

    def weighted_sum(self, x):
        weights = self.normaliser(self.pick(self.floats, self.mask)(x))
        return self.let(f"{self.let(f'{weights} * {self.partner(weights)}')}.sum({self.dim(weights)})")

    def product(self, x):
        x = self.matrix(x)
        *batch, rows, depth = x.shape
        dtype, columns = x.tensor.dtype, self.size(math.prod(batch) * max(rows, depth))
        form = self.pick("right", "right", "linear", "left", "gram" if rows <= 72 else "right", "summed")
        if form == "linear":
            return self.let(f"F.linear({x}, {self.input((columns, depth), dtype)}, {self.input([columns], dtype)})")
        if form == "left":
            return self.let(f"{self.input((columns, rows), dtype)} @ {x}")
        if form == "gram":
            return self.let(f"{x} @ {x}.mT")
        other = self.input((*self.pick(batch, []), depth, columns), dtype)
        if form == "summed":
            return self.let(f"{self.let(f'{x}[..., None] * {other}[..., None, :, :]')}.sum(-2)")
        return self.let(f"{x} @ {other}")

    def condition(self, x):
        rows, columns = x.shape[-2:]
        kind = self.pick("positions", "positions", "data", "lengths")
        if kind == "data":
            return self.input(self.pick((rows, columns), (columns,), (rows, 1)), torch.bool)
        i, j = f"torch.arange({rows}, device=device)[:, None]", f"torch.arange({columns}, device=device)"
        if kind == "lengths":
            return self.let(f"{j} < {self.input(self.pick((rows, 1), ()), torch.int64, (-1, columns + 2))}")
        return self.let(self.pick(*POSITIONAL).format(i=i, j=j, n=self.pick(1, 5, 33, 70, max(columns - rows, 2))))

    def mask(self, x, fill=None):
        x, fill = self.matrix(x), fill or self.pick("0.0", "0.0", "-inf", "-8192.0")
        spellings = ["torch.where({c}, {x}, {fill})", "{x}.masked_fill(~{c}, {fill})"]
        if fill == "-inf":
            spellings.append("{x} + torch.zeros_like({x}).masked_fill(~{c}, -inf)  # mask")
        if fill == "-1e9":
            spellings += [
                "{x} + (1 - {c}.to({x}.dtype)) * -1e9  # mask",
                "{x} + torch.where({c}, 0, -1e9).to({x}.dtype)",
            ]
        if fill == "0.0":
            spellings += ["{x} * {c}  # mask", f"{{x}}.tril({self.pick(0, -3, 40)})", "{x}.triu(1)"]
        code = self.pick(*spellings)
        return self.let(code.format(x=x, c=self.condition(x) if "{c}" in code else None, fill=fill), fill == "-1e9")

    def attention(self, x):
        q = self.matrix(x)
        *batch, rows, depth = q.shape
        keys = self.size(math.prod(batch) * max(rows, depth))
        k, v = (self.input((*batch, keys, n), q.tensor.dtype) for n in (depth, self.pick(16, 32, 8, 3)))
        scores = self.let(f"{q} @ {k}.mT")
        scores = self.let(self.pick("{s} * 0.2", "{s} / -5", "({s} / 20).tanh() * 4").format(s=scores))
        if self.pick(True, True, False):
            scores = self.mask(scores, self.pick("-inf", "-inf", "-8192.0", *["-1e9"] * (q.tensor.dtype != torch.half)))
        elif self.pick(True, False):
            bias = self.input((rows, keys), q.tensor.dtype, self.pick("hidden", "normal"))
            scores = self.let(f"{scores} + {bias}  # mask")
        weights = self.let(self.pick("{s}.softmax(-1)", "{s}.softmax(-1)", "{s}.sigmoid()").format(s=scores))
        return self.let(f"{weights} @ {v}")

    def view(self, x):
        if not x.shape:
            return self.let(f"{x}[None]", False)
        d, small = self.dim(x), x.tensor.numel() * 3 <= MOST_ELEMENTS
        n = x.shape[d]
        part = next((p for p in (4, 3, 2) if n and n % p == 0), 1)
        views = ["{x}.flip({d})", "{x}.roll(3, {d})", "{x}.movedim({d}, 0)", "{x}[..., 1::2]", "{x}[1:]"]
        views += [f"{{x}}.unflatten({{d}}, ({n // part}, {part}))", f"{{x}}.narrow({{d}}, {n // 3}, {n // 2})"]
        if len(x.shape) > 1:
            views += ["{x}.mT", "{x}.mT", "{x}.flatten(-2)", "{x}.diagonal(1, -2, -1)"]
            views += [f"{{x}}.reshape{x.shape[::-1]}"]
        if small:
            views += ["{x}.repeat_interleave(2, {d})", "torch.cat([{x}, {x}.flip(0)], {d})", "F.pad({x}, (2, 1))"]
            views += ["{x}.expand(3, *{x}.shape)", "torch.stack([{x}, {x}.flip(-1)], -1)"]
            views += ["{x}.unfold({d}, 3, 2)"] * (n >= 3)
        return self.let(self.pick(*views).format(x=x, d=d), False)

    def gather(self, x):
        if not x.shape or 0 in x.shape:
            return self.view(x)
        if self.pick(True, False):
            rows = self.input([self.size(math.prod(x.shape[1:]))], torch.int64, (-x.shape[0], x.shape[0]))
            return self.let(f"{x}[{rows}]", False)
        return self.let(f"{x}.gather(-1, {self.input((*x.shape[:-1], 2), torch.int64, (0, x.shape[-1]))})", False)

    def update(self, x):
        """A part is overwritten with values that may come from elsewhere in the same tensor."""
        if not x.shape or 0 in x.shape:
            return self.view(x)
        d = self.dim(x)
        n = x.shape[d]
        part = self.let(f"{x}.narrow({d}, 0, {n // 2 + 1}){self.pick('', f'.flip({d})')}", False)
        if self.pick(True, False):
            return self.let(f"{x}.slice_scatter({part}, {d}, {n - part.shape[d]})", False)
        places = self.let(f"{n - 1} - torch.arange({part.shape[d]}, device=device)")
        return self.let(f"{x}.clone().index_copy_({d}, {places}, {part})", False)

    def move(self, x):
        moves = (self.unary, self.binary, self.reduction, self.view, self.dependent, self.mask) * 2
        moves += (self.normaliser, self.product, self.attention, self.gather, self.weighted_sum, self.update)
        moves += (self.scan,) * 2
        return self.pick(*moves)(x)


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


@st.composite
def programs(draw):
    builder = Builder(draw)
    shape = [builder.size()]
    shape.insert(0, builder.size(shape[0]))
    shape = builder.pick(shape, shape, shape, [builder.pick(2, 3, 1), *shape], shape[1:])
    x = builder.input(shape, builder.pick(*FLOATS, builder.pick(*INTEGERS, torch.bool)))
    results = []
    for _ in range(builder.pick(2, 1, 2, 3, 3, 4, 5)):
        x = builder.move(x)
        results.append(x.name)
    outputs = dict.fromkeys([builder.pick(results[-1], results[-1], *results), results[-1]])
    sorts = any(
        ".sort(" in step.code or ".median(" in step.code for step in builder.steps
    )  # a length that varies is left to PyTorch
    dynamic = builder.pick(*[False] * 24, not sorts)
    return Program(builder.inputs, tuple(builder.steps), tuple(outputs), dynamic, builder.seed)
