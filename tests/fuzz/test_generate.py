import contextlib
import functools
from collections import Counter

import pytest
import torch

from difftest.aten import execute, resolve, written
from difftest.aten.shapes import Shapes
from difftest.backend import in_eager
from difftest.fuzz.builder import Builder, DeadEnd
from difftest.fuzz.choices import RARE_DTYPES, Choices
from difftest.fuzz.generate import generate
from difftest.fuzz.joining import can_join, joined
from difftest.fuzz.ops import CATALOGUE
from difftest.fuzz.orders import Order
from difftest.fuzz.planning import Planner, Wishes
from difftest.fuzz.steering import Steering
from difftest.fuzz.steps import Steps
from difftest.fuzz.styles import called_again, require_valid
from difftest.inputs import copies, draw, draw_calls, prepare, validate
from difftest.program import format_program, parse_program
from difftest.results import Result
from difftest.sources import load

pytestmark = pytest.mark.filterwarnings("ignore")
SEED = parse_program("x = T([64, 48], f16)\ny = T([48], f16)\nr = aten.add.Tensor(x, y, alpha=1)\nreturn r")


def planned(wishes, count, steering=None):
    steering, found = steering or Steering(), []
    planner = Planner(wishes, steering)
    for n in range(count):
        plans = (planner.plan(n, attempt) for attempt in range(50))
        found.append(next(filter(None, (plan.program(generate(plan.order), steering) for plan in plans))))
        steering.note_tried(found[-1])
    return found


@pytest.fixture(scope="module")
def programs():
    seeds = [case.program for case in load([]).cases]
    return planned(Wishes(0, seeds, modes=("eval", "train"), features={"train", "autocast"}), 110)


def test_programs_are_valid_on_the_values_that_a_run_draws(programs):
    for program in programs:
        assert format_program(parse_program(format_program(program))) == format_program(program)
        validate(program)
        runnable = prepare(program, "cpu").program
        for number, inputs in enumerate(draw_calls(runnable, seed=5)):
            execute(runnable.at(number), inputs, "cpu")


def test_programs_train_hold_constants_run_under_autocast_and_are_called_again(programs):
    assert all(bool(program.gradients) == (program.mode == "train") for program in programs)
    assert {program.mode for program in programs} == {"eval", "train"}
    assert any(program.autocast for program in programs)
    assert any(spec.constant for program in programs for _, spec in program.inputs)
    assert any(program.later for program in programs)


def test_a_backend_is_not_given_styles_that_it_lacks():
    found = [Planner(Wishes(0, [SEED], modes=("eval", "train")), Steering()).plan(n, 0) for n in range(200)]
    assert {(plan.order.style.mode, plan.order.style.autocast) for plan in found} == {("eval", None)}


def test_later_calls_change_sizes_strides_overlap_and_numbers():
    text = "x = T([4, 6], f32)\ny = T([4, 6], f32)\naten.mul_.Scalar(x, 0.5)\nr = aten.add.Tensor(x, y)\nreturn r"
    first, kinds = parse_program(text), set()
    for random in map(Choices, range(40)):
        program = called_again(first, random, functools.partial(require_valid, random=random))
        specs = [spec for n in range(program.times_called) for _, spec in program.at(n).inputs]
        kinds |= {"sizes" for spec in specs if spec.shape != (4, 6)} | {"strides" for spec in specs if spec.stride}
        kinds |= {"overlap" for spec in specs if spec.shares} | {"numbers" for _ in program.numbers}
    assert kinds == {"sizes", "strides", "overlap", "numbers"}


def test_a_write_that_overlaps_its_own_source_in_a_later_call_is_refused():
    text = "x = T([6], f32)\ny = T([6], f32)\naten.add_.Tensor(x, y)\nreturn\nCall: y = T([6], f32, stride=(2,)"
    require_valid(parse_program(f"{text})"), Choices(0))
    with pytest.raises(DeadEnd):
        require_valid(parse_program(f"{text}, shares=x)"), Choices(0))


def test_joined_programs_give_the_results_of_their_parts(programs):
    parts = [p for p in programs if can_join(p, SEED) and not any(map(is_random, p.calls))][:3]
    inputs = [draw(part) for part in parts]
    whole = parse_program(format_program(joined(parts)))
    apart = [y for part, each in zip(parts, inputs, strict=True) for y in in_eager(part, "cpu").run(copies(each))]
    together = in_eager(whole, "cpu").run([x for each in inputs for x in each])
    torch.testing.assert_close(list(together), apart, rtol=0, atol=0, equal_nan=True)


def is_random(call):
    return torch.Tag.nondeterministic_seeded in resolve(call.op).tags or "empty" in call.op


def test_programs_reach_the_rare_cases(programs):
    specs = [spec for program in programs for _, spec in program.inputs]
    sizes = {size for spec in specs for size in spec.shape}
    lengths = {len(program.calls) for program in programs}
    assert min(lengths) <= 2 and 25 <= max(lengths) <= 30
    assert {"u8", "i8", "b8", "bf16", "f64"} <= {spec.dtype for spec in specs}
    assert RARE_DTYPES.keys() & {spec.dtype for spec in specs}
    assert {0, 1, 7, 8, 9, 15, 17, 33} <= sizes
    assert max(sizes) > 32768
    assert any(spec.offset for spec in specs)
    assert any(spec.stride and 0 in spec.stride for spec in specs)

    def writes_through_a_view(program):
        steps = Shapes(program).steps
        views = {name for step in steps if step.op.is_view for name in step.call.names}
        return any(written(step.op, vars(step.arguments)) and step.call.uses[0] in views for step in steps)

    assert any(map(writes_through_a_view, programs))
    assert any(not call.uses for program in programs for call in program.calls)
    assert any(len(set(call.uses)) < len(call.uses) for program in programs for call in program.calls)


def test_every_operator_of_core_aten_is_made():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)
    # The sym_ operators ask for a tensor's sizes, and leave nothing in a graph.
    core = {str(op) for op in overloads if torch.Tag.core in op.tags and "sym_" not in str(op)}
    assert core <= {entry.full_name for entry in CATALOGUE.values()}
    for entry in CATALOGUE.values():
        resolve(entry.full_name)
        assert any(makes_a_call(entry, attempt) for attempt in range(10)), entry.op


def makes_a_call(entry, attempt):
    builder = Builder(Choices(attempt), lambda _: None)
    try:
        Steps(builder, {}, ())(None, entry.family, entry=entry)
    except DeadEnd:
        return False
    return builder.calls[-1].op == entry.full_name


def test_a_seed_is_mutated_in_dtype_layout_size_and_arguments():
    found = generate(Order("0", "seed", [SEED], count=40))
    assert {program.calls[0].op for program in found} == {"aten.add.Tensor"}
    firsts = [program.inputs[0][1] for program in found]
    for part in ("dtype", "shape", "stride"):
        assert len({getattr(spec, part) for spec in firsts}) > 3
    assert {type(dict(program.calls[0].kwargs)["alpha"]) for program in found} >= {int, float}


def test_nothing_depends_on_strides_that_pytorch_does_not_promise():
    builder = Builder(Choices(0), lambda _: None)
    x = builder.new([4, 6], "f32", plain=1)
    (computed,) = builder.call("neg", x)
    for source in (computed, x):
        (reshaped,) = builder.call("reshape", source, [24])
        with pytest.raises(DeadEnd) if source is computed else contextlib.nullcontext():
            builder.call("zero_", reshaped)
    builder.call("_reshape_alias", x, [6, 4], [4, 1])
    for sizes in ([6, 4], [3, 4]):
        with pytest.raises(DeadEnd):
            builder.call("_reshape_alias", x, sizes, [1, 2])


def counts(steering):
    found = generate(Order("0", count=40, appeal=steering.appeal(), ops=("amax", "amin")))
    return Counter(call.op for program in found for call in program.calls)


def one_call(op):
    return parse_program(f"x = T([4], f32)\nr = aten.{op}.default(x, [0])\nreturn r")


def test_it_favours_what_it_has_not_tried_and_avoids_what_it_has_found():
    steering = Steering()
    for _ in range(100):
        steering.note_tried(one_call("amax"))
    found = counts(steering)
    assert found["aten.amin.default"] > 2 * found["aten.amax.default"]
    for _ in range(100):
        steering.note_tried(one_call("amin"))
        steering.note_results(one_call("amin"), [Result("", "inductor", "normal", "mismatch")])
        steering.note_results(one_call("amax"), [])
    found = counts(steering)
    assert found["aten.amax.default"] > 2 * found["aten.amin.default"]
