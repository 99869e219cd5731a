import pytest
import torch

from difftest.aten.shapes import Shapes, meta_tensor
from difftest.inputs import prepare
from difftest.inputs.resizing import Resizer
from difftest.inputs.scaling import BUDGET, elements, scale
from difftest.program import parse_program, parse_row
from difftest.sources import load, select


def shapes(program):
    return [spec.shape for _, spec in program.inputs]


def test_the_bundled_rows_land_between_the_budget_and_twice_that():
    cases = select(load(["bundled"]).cases, models=["*/*"], limit=60)
    prepared = [prepare(case.program, "cpu") for case in cases]
    assert sum(each.scaled for each in prepared) > 30
    for case, each in zip(cases, prepared, strict=True):
        assert [len(shape) for shape in shapes(each.program)] == [len(shape) for shape in shapes(case.program)]
        if each.scaled:
            assert BUDGET <= each.elements < 2 * BUDGET
            assert "scaled down" in each.ran_as()


def test_layout_broadcast_and_odd_tail_survive():
    shape = "[64, 203, 57, 57], f16"
    row = f"((T({shape}, stride=(659547, 1, 11571, 203)), T({shape}, stride=(203, 1, 0, 0))), {{}})"
    (_, image), (_, gate) = scale(parse_row("aten.mul.Tensor", row)).inputs
    _, c, h, w = image.shape
    assert image.numel < 64 * 203 * 57 * 57 / 100
    assert image.stride == (c * h * w, 1, w * c, c)
    assert (gate.shape, gate.stride) == (image.shape, (c, 1, 0, 0))
    assert c % 2 == w % 2 == 1


def test_gaps_survive():
    ((_, spec),) = scale(parse_row("aten.neg.default", "((T([40000, 768], f16, stride=(2304, 1)),), {})")).inputs
    assert spec.shape[0] < 40000
    assert spec.stride == (3 * spec.shape[1], 1)


def test_reductions_keep_their_length_where_they_can():
    left, right = shapes(scale(parse_row("aten.mm.default", "((T([4096, 4096], f16), T([4096, 4096], f16)), {})")))
    assert left[1] == right[0] == 4096 > left[0]
    assert shapes(scale(parse_row("aten.sum.dim_IntList", "((T([8192, 8192], f16), [0]), {})")))[0][0] == 8192


def test_a_chain_is_scaled_as_a_whole():
    program = parse_program(
        "x = T([4096, 24, 64], f32)\nw = T([1536, 96], f32)\nflat = aten.view.default(x, [4096, 1536])\n"
        "y = aten.mm.default(flat, w)\nr = aten.sum.dim_IntList(y, [0])\nreturn r"
    )
    smaller = scale(program)
    assert BUDGET <= elements(smaller) < 2 * BUDGET
    assert Shapes(smaller).complete


def test_small_programs_full_size_runs_and_written_values_are_left_alone():
    big = parse_row("aten.neg.default", "((T([9000, 9000], f16),), {})")
    assert prepare(big, "cpu", budget=None).ran_as() is None
    assert prepare(parse_row("aten.neg.default", "((T([90, 90], f16),), {})"), "cpu").ran_as() is None
    assert not prepare(parse_row("aten.neg.default", "((T([9000, 9000], f16, values=[1]),), {})"), "cpu").scaled


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_operator_stays_valid_when_any_one_axis_shrinks():
    broken = []
    for case in {
        case.op: case for case in load(["bundled"]).cases if case.synthetic and "cudnn" not in case.op
    }.values():
        resizer = Resizer(prepare(case.program, "cpu", budget=None).program)
        free = {key: axis for key, axis in resizer.axes.items() if axis.size - 2 >= max(axis.least, 4)}
        if free and all(resizer.resize({key: axis.size - 2}) is None for key, axis in free.items()):
            broken.append(case.op)
    assert broken == []


def test_a_thin_slice_of_a_huge_tensor_keeps_its_shape_and_narrower_gaps():
    program = parse_row("aten.sigmoid.default", "((T([1024, 192], f16, stride=(47808, 1)),), {})")
    prepared = prepare(program, "cpu")
    ((_, spec),) = prepared.program.inputs
    assert (spec.shape, spec.stride) == ((1024, 192), (768, 1))
    assert "narrower gaps in x0" in prepared.ran_as()
    assert prepare(program, "cpu", budget=None).program.inputs == program.inputs


def test_a_size_past_the_limit_of_a_tensor_is_refused():
    resizer = Resizer(parse_program("x = T([8, 8, 8, 8], f32)\nr = aten.relu.default(x)\nreturn r"))
    assert resizer.resize(dict.fromkeys(resizer.axes, 65)) is not None
    assert resizer.resize(dict.fromkeys(resizer.axes, 65537)) is None


def test_a_size_that_changes_the_number_of_a_splits_parts_is_refused():
    resizer = Resizer(parse_program("x = T([7], f32)\na, b = aten.split.Tensor(x, 4)\nreturn b"))
    (axis,) = resizer.axes
    assert resizer.resize({axis: 3}) is None
    assert resizer.resize({axis: 6})[0].inputs[0][1].shape == (6,)


def test_a_convolution_backward_with_no_spatial_dimension_is_left_for_eager_to_reject():
    text = "g = T([1, 4], f32)\nx = T([1, 2], f32)\nw = T([4, 1], f32)\n"
    text += (
        "a, b, c = aten.convolution_backward.default(g, x, w, None, [1], [0], [2], False, [0], 2, [True, True, False])"
    )
    program = parse_program(text + "\nreturn b")
    assert Resizer(program).resize({})[0].inputs == program.inputs


def test_scaled_mm_keeps_the_sizes_and_layout_that_cuda_needs():
    row = (
        "((T([4099, 4096], f8e4m3fn), T([4096, 1040], f8e4m3fn, stride=(1, 4096)), T([4099, 1], f32), "
        "T([1, 1040], f32), T([1040], bf16)), {'out_dtype': bf16})"
    )
    prepared = prepare(parse_row("aten._scaled_mm.default", row), "cpu")
    whole = prepared.resized.program
    assert prepared.scaled and whole.times_called == 3
    for call in map(whole.at, range(3)):
        # Torch's own meta kernel makes CUDA's checks.
        torch._scaled_mm(*(meta_tensor(spec) for _, spec in call.inputs), out_dtype=torch.bfloat16)
