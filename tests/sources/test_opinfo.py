import random

import pytest
import torch

from difftest.aten import execute
from difftest.inputs import draw
from difftest.program import case_id, format_program, parse_program, parse_row
from difftest.sources import opinfo

NAMES = (
    "add",
    "gather",
    "acos",
    "linalg.cholesky",
    "nn.functional.gelu",
    "as_strided",
    "new_empty",
    "masked_fill",
    "mm",
    "matmul",
)


@pytest.fixture(scope="module", autouse=True)
def few_opinfos():
    infos = [info for info in opinfo.database() if info.name in NAMES]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opinfo, "database", lambda: infos)
        yield


@pytest.fixture(scope="module")
def cases(few_opinfos):
    return opinfo.opinfo_cases()


def specs(cases, op, position):
    found = [case.program.inputs[position][1] for case in cases if case.op == op]
    assert found
    return [spec for spec in found if spec.numel]


def test_cases_are_distinct_synthetic_rows(cases):
    assert len({case.id for case in cases}) == len(cases) > 100
    for case in cases:
        assert case.synthetic and len(case.program.calls) == 1 and case.id == case_id(case.program)
        assert [model.partition("/")[0] for model in case.models] == ["OpInfo"]


def test_every_program_prints_and_parses(cases):
    for case in cases:
        assert case_id(parse_program(format_program(case.program))) == case.id
        assert case_id(parse_row(case.op, case.args)) == case.id


def test_every_program_runs_in_eager_on_drawn_values(cases):
    for case in cases:
        assert "r" in execute(case.program, draw(case.program, 3), "cpu")


def test_values_are_kept_only_where_validity_needs_them(cases):
    for op, position in [("aten.gather.default", 1), ("aten.acos.default", 0), ("aten.linalg_cholesky_ex.default", 0)]:
        assert all(spec.values for spec in specs(cases, op, position))
    for op in ("aten.gather.default", "aten.add.Tensor"):
        assert not any(spec.values for spec in specs(cases, op, 0) if spec.dtype == "f32")


def test_backward_calls_and_layouts_are_recorded(cases):
    assert specs(cases, "aten.gelu_backward.default", 0)
    assert any(spec.offset for spec in specs(cases, "aten.as_strided.default", 0))
    assert any(spec.stride for case in cases for _, spec in case.program.inputs)


def test_the_same_seed_gives_the_same_cases_and_leaves_generators_alone(cases):
    torch.manual_seed(5)
    before = torch.get_rng_state(), random.getstate()
    assert [case.id for case in opinfo.opinfo_cases()] == [case.id for case in cases]
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert [case.id for case in opinfo.opinfo_cases(seed=1)] != [case.id for case in cases]


@pytest.mark.parametrize("glob", ["aten.gather.*", "gather", "aten::gather.default"])
def test_a_glob_selects_the_same_cases(cases, glob):
    expected = [case.id for case in cases if case.op == "aten.gather.default"]
    assert [case.id for case in opinfo.opinfo_cases(ops=[glob])] == expected


def test_backend_flags_can_still_be_set():
    assert not torch.backends.flags_frozen()
