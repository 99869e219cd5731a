import contextlib
import random
from collections import Counter

import pytest
import torch

from difftest.aten import execute, resolve, written
from difftest.aten.shapes import Shapes
from difftest.fuzz.builder import Builder, DeadEnd
from difftest.fuzz.choices import Choices
from difftest.fuzz.generate import generate
from difftest.fuzz.motifs import Steps
from difftest.fuzz.ops import CATALOGUE
from difftest.fuzz.steering import Steering
from difftest.inputs import draw, prepare, validate
from difftest.program import format_program, parse_program
from difftest.sources import load

pytestmark = pytest.mark.filterwarnings("ignore")
SEED = parse_program("x = T([64, 48], f16)\ny = T([48], f16)\nr = aten.add.Tensor(x, y, alpha=1)\nreturn r")


@pytest.fixture(scope="module")
def programs():
    seeds = [case.program for case in load([]).cases]
    steering, found = Steering(), []
    for n in range(200):
        found.append(generate(str(n), steering, random.Random(n).choice(seeds), 0.1, ()))
        steering.note_tried(found[-1])
    return found


def test_programs_are_valid_on_the_values_that_a_run_draws(programs):
    for program in programs:
        assert format_program(parse_program(format_program(program))) == format_program(program)
        validate(program)
        runnable = prepare(program, "cpu").program
        execute(runnable, draw(runnable), "cpu")


def test_programs_reach_the_rare_cases(programs):
    specs = [spec for program in programs for _, spec in program.inputs]
    sizes = {size for spec in specs for size in spec.shape}
    assert {len(program.calls) for program in programs} == {1, 2, 3, 4, 5, 6}
    assert {"u8", "i8", "b8", "bf16", "f64", "f8e4m3fn", "u64"} <= {spec.dtype for spec in specs}
    assert {0, 1, 7, 8, 9, 15, 17, 33} <= sizes
    assert max(sizes) > 32768
    assert any(spec.offset for spec in specs)
    assert any(spec.stride and 0 in spec.stride for spec in specs)

    def writes_through_a_view(program):
        steps = Shapes(program).steps
        views = {name for step in steps if step.op.is_view for name in step.call.names}
        return any(written(step.op, vars(step.arguments)) and step.call.uses[0] in views for step in steps)

    assert any(map(writes_through_a_view, programs))
    assert any(not program.inputs for program in programs)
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
    found = [generate(str(n), Steering(), SEED, 1.0, ()) for n in range(40)]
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
    found = (generate(str(n), steering, SEED, 0.0, ("amax", "amin")) for n in range(40))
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
        steering.note_verdicts(one_call("amin"), ["inductor"])
        steering.note_verdicts(one_call("amax"), [])
    found = counts(steering)
    assert found["aten.amax.default"] > 2 * found["aten.amin.default"]
