from dataclasses import replace

import pytest
from lab import check

from difftest.backend import Target, in_eager
from difftest.program import ParseError, case_id, format_program, parse_program
from difftest.program.printing import format_line
from difftest_backends.eager import Eager
from difftest_backends.torch_compile import TorchCompile

MIXED = """Autocast: bf16
x = T([5, 40], f32)
w = T([40, 6], f32)
b = T([6], f32)
h = aten.mm.default(x, w)
r = aten.add.Tensor(h, b)
return r
"""


class Altered(Eager):
    def __init__(self, change, features=Eager.features):
        super().__init__(Target())
        self.change, self.features = change, features

    def compile(self, program, inputs):
        return in_eager(self.change(program), "cpu")


def test_it_is_part_of_the_text_and_of_the_id():
    program = parse_program(MIXED)
    assert format_program(program) == MIXED
    assert format_line([program]) == "Format: 4\n"
    assert case_id(program) != case_id(replace(program, autocast=None))
    with pytest.raises(ParseError, match="autocast is to bf16 or f16, not 'f32'"):
        parse_program(MIXED.replace("bf16", "f32"))


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_the_reference_has_the_casts_that_eager_makes(mode):
    text = f"Mode: {mode}\n{MIXED}"
    assert check(TorchCompile(Target(argument="aot_eager")), text).verdict == "match"
    in_bf16 = Altered(lambda program: replace(program, autocast="bf16"))
    assert check(in_bf16, text).verdict == "match"
    assert check(in_bf16, text.replace("bf16", "f16")).verdict in ("mismatch", "imprecise")


def test_a_backend_that_ignores_it_is_wrong_and_one_that_lacks_it_is_not_asked():
    text = MIXED.replace("return r", "return h")
    ignoring = check(Altered(lambda program: replace(program, autocast=None)), text)
    assert (ignoring.verdict, ignoring.kind) == ("mismatch", "dtype")
    assert check(Altered(lambda program: program, frozenset()), text).verdict == "skipped"


@pytest.mark.parametrize("cast", ["aten.to.dtype(x, f16)", "aten.type_as.default(x, like)"])
def test_a_cast_that_would_do_nothing_in_f64_has_its_dtype_and_its_rounding(cast):
    text = f"x = T([40], f32)\nlike = T([1], f16)\nh = {cast}\nr = aten.mul.Tensor(h, 3)\nreturn h, r"
    assert check(Altered(lambda program: program), text).verdict == "match"
    assert check(Altered(lambda _: parse_program(text.replace(cast, "aten.clone.default(x)"))), text).kind == "dtype"
