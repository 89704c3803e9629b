from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nautilus.cli.inputs import InputType, parse_input, parse_inputs
from nautilus.errors import NautilusError
from nautilus.ir.printer import SHORT_TYPES

fuzz = settings(max_examples=200, deadline=None, derandomize=True, database=None)
WORDS = ["bf16", "i64", "u8", "bool", "[", "]", ",", "<", " ", "0", "7", "9" * 20, "-", "_", "S", "=", "٣", "²", "\n"]
TEXT = st.text(max_size=12) | st.lists(st.sampled_from(WORDS), max_size=9).map("".join)


@pytest.mark.parametrize(
    "text",
    ["bf16[2,4096]", "BF16[2, 4096]", " bfloat16 [ 2 , 4_096 , ] ", "torch.bfloat16[2,4096]", "bf16[2,\xa04096]"],
)
def test_spellings(text):
    assert parse_input(text, {}) == InputType(torch.bfloat16, (2, 4096))


def test_integers_stay_in_their_range():
    drawn = parse_input("i32[500] < 3", {}).draw("cpu")
    assert (drawn.dtype, drawn.unique().tolist()) == (torch.int32, [0, 1, 2])


def test_named_sizes_go_from_the_smallest_to_the_largest():
    parsed = parse_inputs(["f32[B,S]"], ["S=4096, 512", "B=2", "B=8"])
    assert [each.shape for (each,) in parsed] == [(2, 512), (8, 512), (2, 4096), (8, 4096)]


@pytest.mark.parametrize(
    ("text", "sizes", "cause"),
    [
        ("bf16(2,3)", [], "write it as"),
        ("bf17[2]", [], "unknown type 'bf17'"),
        ("f32[2,-1]", [], "'-1' is not a size"),
        ("f32[4,096]", [], "'096' is not a size"),
        ("i64[8]", [], "names its range"),
        ("u8[8]<257", [], "cannot range"),
        ("f32[8]<3", [], "only an integer"),
        ("f32[S]", [], "--size S="),
        ("f32[S]", ["S=4,096"], "write it as"),
        ("f32[8]", ["S=4"], "no --input has"),
        ("f32[99999999999,99999999999]", [], "that large"),
    ],
)
def test_mistakes_are_named(text, sizes, cause):
    with pytest.raises(NautilusError, match=cause):
        parse_inputs([text], sizes)


@fuzz
@given(
    TEXT | st.tuples(TEXT, TEXT).map("i64[{0[0]}]<{0[1]}".format), st.lists(TEXT | TEXT.map("S={}".format), max_size=2)
)
def test_any_text_is_a_tensor_or_a_refusal(text, sizes):
    with suppress(NautilusError):
        for (parsed,) in parse_inputs([text], sizes):
            assert parsed.draw("meta").shape == parsed.shape


@fuzz
@given(st.sampled_from(list(SHORT_TYPES)), st.lists(st.integers(0, 5), max_size=4), st.sampled_from([",", " , "]))
def test_every_type_can_be_written_and_drawn(dtype, shape, comma):
    integer = not dtype.is_floating_point and dtype != torch.bool
    text = f"{SHORT_TYPES[dtype]}[{comma.join(map(str, shape))}]" + "<9" * integer
    drawn = parse_input(text, {}).draw("cpu")
    assert (drawn.dtype, list(drawn.shape)) == (dtype, shape)
