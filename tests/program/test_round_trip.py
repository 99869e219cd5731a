"""Printing and then parsing gives the same program. Programs are compared by repr, which tells 0 from 0.0 and False."""

from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from difftest.program import (
    DTYPES,
    Call,
    ParseError,
    Program,
    Ref,
    Symbol,
    TensorSpec,
    case_id,
    format_program,
    format_row,
    parse_program,
    parse_programs,
    parse_row,
)

quick = settings(derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=HealthCheck)

OPS = st.sampled_from(["aten.add.Tensor", "aten._softmax.default", "aten.add_.Scalar", "aten.__and__.Tensor"])
COMPLEX = st.builds(complex, st.floats(), st.floats())
CONSTANTS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    COMPLEX,
    st.text("a #'\"\\()[]{},=\n\t\0\u00e9\u2028\U0001f600", max_size=6),
    st.sampled_from([*DTYPES, "torch.strided", "torch.channels_last"]).map(Symbol),
)
ELEMENTS = {"float": st.floats(), "complex": COMPLEX, "int": st.integers(0, 127), "bool": st.booleans()}


def tuples(items, **sizes):
    return st.lists(items, **sizes).map(tuple)


@st.composite
def tensors(draw):
    shape = draw(tuples(st.integers(0, 40), max_size=4))
    dtype = draw(st.sampled_from(list(DTYPES)))
    stride = draw(st.none() | tuples(st.integers(0, 9999), min_size=len(shape), max_size=len(shape)))
    most = min(TensorSpec(shape, dtype).numel, 3)
    elements = st.floats(-448, 448) if dtype == "f8e4m3fn" else ELEMENTS[DTYPES[dtype].kind]
    values = draw(st.none() | tuples(elements, min_size=min(most, 1), max_size=most))
    return TensorSpec(shape, dtype, stride, draw(st.sampled_from([0, 7])), values)


def calls(leaves, target):
    flat = leaves | tuples(leaves, max_size=3)
    values = flat | tuples(flat, max_size=2)
    keywords = st.dictionaries(st.sampled_from(["dim", "dtype", "from", "T"]), values, max_size=2)
    return st.builds(Call, OPS, tuples(values, max_size=3), keywords.map(lambda found: tuple(found.items())), target)


@st.composite
def rows(draw):
    inputs = []

    def declare(leaf):
        if not isinstance(leaf, TensorSpec):
            return leaf
        inputs.append((f"x{len(inputs)}", leaf))
        return Ref(inputs[-1][0])

    call = draw(calls(tensors() | CONSTANTS, st.just("r"))).map_leaves(declare)
    return Program(tuple(inputs), (call,), ("r",))


@st.composite
def programs(draw):
    inputs = tuple(zip(["x", "format", "größe"], draw(st.lists(tensors(), min_size=1, max_size=3)), strict=False))
    names = [name for name, _ in inputs]
    body = []
    for n in range(draw(st.integers(1, 3))):
        targets = st.sampled_from([None, f"r{n}", (f"r{n}",), (f"r{n}", f"s{n}")])
        body.append(draw(calls(st.sampled_from(list(names)).map(Ref) | CONSTANTS, targets)))
        names += body[-1].names
    outputs = draw(tuples(st.sampled_from(names), max_size=3))
    return Program(
        inputs, tuple(body), outputs, draw(st.sampled_from([None, "a-name", "it's (two: words", "issue #123"]))
    )


@st.composite
def with_role(draw, spec, earlier, roles):
    owners = [name for name, other in earlier if other.dtype == spec.dtype and not (other.shares or other.constant)]
    role = draw(st.sampled_from([{}, *roles, *({"shares": owner} for owner in owners)]))
    return replace(spec, **role)


@st.composite
def cases(draw):
    """Programs of format 2: with a mode, roles, numbers and later calls."""
    program, numbers, inputs = draw(programs()), st.booleans() | st.integers(-9, 2**63) | st.floats() | COMPLEX, []
    dtype = program.inputs[0][1].dtype
    for name, spec in (*program.inputs, ("twin", TensorSpec((3,), dtype))):
        grad = [{"grad": True}] * (DTYPES[spec.dtype].kind in ("float", "complex"))
        inputs.append((name, draw(with_role(spec, inputs, [{"constant": True}, *grad]))))
    given = tuple(zip(["scale", "mode", "call"], draw(st.lists(numbers, max_size=3)), strict=False))
    use = Call("aten.full.default", tuple(Ref(name) for name, _ in given))
    later = []
    for _ in range(draw(st.integers(0, 3))):
        shapes = [(name, spec) for name, spec in inputs if not spec.constant and draw(st.booleans())]
        changes = [(n, TensorSpec(draw(tensors()).shape, s.dtype, shares=s.shares)) for n, s in shapes]
        later.append((*changes, *((name, draw(numbers)) for name, _ in given if draw(st.booleans()))))
    mode = draw(st.sampled_from(["eval", "train"]))
    return replace(
        program, inputs=tuple(inputs), calls=(*program.calls, use), numbers=given, later=tuple(later), mode=mode
    )


@quick
@given(rows())
def test_rows(program):
    assert repr(parse_row(*format_row(program))) == repr(program)
    assert case_id(parse_program(format_program(program))) == case_id(program)


@quick
@given(programs() | cases())
def test_programs(program):
    assert repr(parse_program(format_program(program))) == repr(program)


@quick
@given(programs() | cases(), st.data())
def test_damaged_text_gives_a_program_or_a_parse_error(program, data):
    text = format_program(program)
    at = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text("()[]{},=.-+'\"\\#jeT0 \n", max_size=3))
    found = list(parse_programs(text[:at] + damage + text[at + data.draw(st.integers(0, 3)) :]))
    assert found
    for _, result in found:
        assert isinstance(result, ParseError) or case_id(parse_program(format_program(result))) == case_id(result)
