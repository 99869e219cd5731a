import torch

from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge
from difftest.oracle.reference import reference
from difftest.program import parse_program


def test_a_profile_places_the_errors_of_a_tensor_that_is_judged_in_chunks():
    program = parse_program("x = T([2, 600, 640], f32)\nr = aten.neg.default(x)\nreturn r")
    x = torch.ones(2, 600, 640)
    got = -x
    got[1, 599, 620:] -= 8 * torch.finfo(torch.float32).eps
    got[0, 0, 0] = torch.nan
    profile = judge(Observation([got], [x]), reference(program, [x]), Observation([-x], [x])).error_profile
    assert profile["allowed"] == [x.numel() - 21] + [0] * 27
    assert {n: count for n, count in enumerate(profile["wrong"]) if count} == {4: 20, 27: 1}
    cells = {(r, c): n for r, row in enumerate(profile["map"]) for c, n in enumerate(row) if n}
    assert cells == {(0, 0): 1, (15, 31): 20}
    assert profile["worst"][0] == {"index": [0, 0, 0], "got": "nan", "eager": "-1", "reference": "-1", "ulp": "inf"}
    assert profile["worst"][1]["index"][:2] == [1, 599]
