"""Programs through the exporter and ONNX Runtime, against eager."""

import dataclasses

import pytest
import torch

from difftest.aten import TORCH_DTYPES, execute
from difftest.backend import Declined, Target, Unsupported, to_graph
from difftest.backend.failures import is_slip
from difftest.program import parse_program
from difftest_backends.ort import OnnxRuntime, caches
from difftest_backends.ort.errors import SessionError, root_cause
from difftest_backends.ort.export import OPSET, export, input_name
from difftest_backends.ort.rewrite import rewrite
from difftest_backends.ort.rules import RULES

aten = torch.ops.aten


def parse(text):
    return parse_program(text.replace("; ", "\n"))


def draw(program, seed=0):
    """Inputs with their strides. Integers are 0 or 1, which suits any index."""
    torch.manual_seed(seed)
    tensors = []
    for _, spec in program.inputs:
        dtype = TORCH_DTYPES[spec.dtype]
        exact = not (dtype.is_floating_point or dtype.is_complex)
        memory = torch.randint(2, (spec.span,)).to(dtype) if exact else torch.randn(spec.span, dtype=dtype)
        tensors.append(memory.as_strided(spec.shape, spec.strides, spec.offset))
        if spec.values:
            tensors[-1].copy_(torch.tensor(spec.values).view(spec.shape))
    return tensors


def compiled(program, **target):
    return OnnxRuntime(Target(**target)).compile(program, draw(program))


def run(executable, inputs):
    return executable.fetch(executable.run(executable.load(inputs)), inputs)


def memory(tensors):
    return [torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()) for tensor in tensors]


def check(text, **target):
    """One compilation gives eager's outputs, and leaves eager's bytes in the inputs, for several draws."""
    program = parse(text)
    executable = compiled(program, **target)
    for seed in (1, 2):
        ours, eagers = draw(program, seed), draw(program, seed)
        names = execute(program, eagers, "cpu")
        torch.testing.assert_close(run(executable, ours), [names[n] for n in program.outputs], equal_nan=True)
        torch.testing.assert_close(memory(ours), memory(eagers), equal_nan=True)
    return executable


BINDINGS = {
    "strides": "x = T([3, 4], f32, stride=(1, 5), offset=2); y = T([3, 4], f32, stride=(0, 1)); "
    "r = aten.sub.Tensor(x, y); return r",
    "bf16": "x = T([2, 3], bf16); r = aten.t.default(x); return r",
    "bool": "x = T([5], b8); r = aten.bitwise_not.default(x); return r",
    "empty": "x = T([0, 3], f16); r = aten.neg.default(x); return r",
    "no dimensions": "x = T([], i64); r = aten.add.Tensor(x, 1099511627779); return r",
    "unused input": "u = T([2], f32); x = T([2], f64); r = aten.new_ones.default(x, [3]); return r",
    "no inputs": "r = aten.arange.default(4); return r",
    "complex": "x = T([2, 8], c64); r = aten._fft_c2c.default(x, [1], 0, True); a = aten.abs.default(x); return r, a",
    "shape from the data": "x = T([40], b8); r = aten.nonzero.default(x); return r",
    "an input and a repeat": "x = T([3], f32); r = aten.neg.default(x); return r, x, r",
}
WRITES = {
    "in place": "x = T([3, 4], f32, stride=(10, 2)); r = aten.relu_.default(x); return r",
    "through a view": "x = T([4, 3], f32); a, b = aten.split.Tensor(x, 2); aten.mul_.Tensor(b, 2); return a",
    "after a read": "x = T([4], f32); r = aten.neg.default(x); aten.zero_.default(x); return r",
    "stride 0": "x = T([3, 2], f32, stride=(0, 1)); r = aten.fill_.Scalar(x, 4); return r",
    "out argument": "x = T([3], f32); y = T([3], f32); aten.neg.out(x, out=y); return x",
    "to a copy": "x = T([2, 3], f32, stride=(1, 2)); c = aten.reshape.default(x, [6]); aten.zero_.default(c); return c",
    "unsqueeze_": "x = T([2, 3], f32); r = aten.unsqueeze_.default(x, 1); return r, x",
    "as_strided_": "x = T([2, 3], f32); r = aten.as_strided_.default(x, [3, 2], [1, 3]); return r",
    "metadata then values": "x = T([2, 3], f32); y = T([2], f32); a = aten.relu_.default(x); aten.t_.default(a); "
    "aten.add_.Tensor(x, y); return a",
    "complex": "x = T([3], c64); y = T([3], c64); r = aten.add_.Tensor(x, y); return r",
}
CONVOLUTION = (
    "g = T([2, 4, 3, 3], f32); x = T([2, 6, 6, 6], f32); w = T([4, 3, 3, 3], f32); "
    "a, b, c = aten.convolution_backward.default(g, x, w, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, "
    "[True, True, True]); "
)
AVERAGE_POOL = (
    "g = T([2, 3, 4], f32); x = T([2, 5, 7], f32); "
    "r = aten.avg_pool2d_backward.default(g, x, [3, 3], [2, 2], [1, 1], False, False, None); return r"
)
REWRITTEN = {
    "convolution": CONVOLUTION + "return a, b, c",
    "a view of a rewritten result": CONVOLUTION + "v = aten.view.default(b, [-1]); return v",
    "transposed convolution": "g = T([2, 6, 10], f32); x = T([2, 4, 5], f32); w = T([4, 3, 3], f32); "
    "a, b, c = aten.convolution_backward.default(g, x, w, [0], [2], [1], [1], True, [1], 2, [True, True, False]); "
    "return a, b",
    "average pool": AVERAGE_POOL,
    "adaptive pool": "g = T([2, 3, 2], f32); x = T([2, 7, 5], f32); "
    "r = aten._adaptive_avg_pool2d_backward.default(g, x); return r",
    "upsampling twice": "g = T([1, 2, 8, 12], f32); "
    "h = aten.upsample_nearest2d_backward.default(g, [8, 12], [1, 2, 4, 6]); "
    "r = aten.upsample_bilinear2d_backward.default(h, [4, 6], [1, 2, 3, 2], False); return r",
    "grid": "g = T([1, 2, 3, 3], f32); x = T([1, 2, 4, 5], f32); p = T([1, 3, 3, 2], f32); "
    "a, b = aten.grid_sampler_2d_backward.default(g, x, p, 0, 1, False, [True, True]); return a, b",
    "bags": "g = T([2, 3], f16); t = T([4, 3], f16); i = T([5], i64); o = T([2], i64, values=[0, 2]); b = T([0], i64); "
    "r = aten._embedding_bag_per_sample_weights_backward.default(g, t, i, o, b, 0, 1); return r",
    "index_put": "x = T([3, 2], f32); i = T([4], i64); v = T([4, 2], f32); "
    "r = aten._index_put_impl_.default(x, [i], v, True, True); return r",
    "silu": "g = T([9], f32); x = T([9], f32); r = aten.silu_backward.default(g, x); return r",
}


@pytest.mark.parametrize("name", BINDINGS)
def test_tensors_go_in_and_come_out(name):
    assert not check(BINDINGS[name]).notes


@pytest.mark.parametrize("name", WRITES)
def test_writes_reach_the_inputs(name):
    check(WRITES[name])


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewrites_export_and_are_noted(name):
    notes = check(REWRITTEN[name]).notes
    assert notes
    assert all(" rewritten as " in note for note in notes)


def test_outputs_survive_the_next_run():
    program = parse("x = T([64], f32); r = aten.neg.default(x); return r")
    executable, inputs = compiled(program), draw(program)
    (first,) = run(executable, inputs)
    run(executable, draw(program, 1))
    assert torch.equal(first, -inputs[0])


def test_code_and_kind_of_work():
    work = check("x = T([4], f32); r = aten.tanh.default(x); return r")
    view = check("x = T([4], f32); r = aten.view.default(x, [2, 2]); return r")
    assert "Tanh (input0)" in work.code
    assert (work.executed_as, view.executed_as) == ("library", "view")


def test_noopt_leaves_the_graph_as_translated():
    text = "x = T([2, 3], f32); y = aten.t.default(x); r = aten.t.default(y); return r"
    assert "Transpose" not in check(text).code
    assert "Transpose" in check(text, variants=frozenset({"noopt"})).code


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = T([3], f32); r = aten.digamma.default(x); return r", "^torch.onnx.export: .*No ONNX function found"),
        ("x = T([3], bf16); r = aten.erf.default(x); return r", "^ONNX Runtime: NOT_IMPLEMENTED.* Erf"),
    ],
)
def test_refusals_are_quoted_in_one_line(text, words):
    with pytest.raises(Unsupported, match=words) as caught:
        compiled(parse(text))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 250


def test_a_failure_while_running_is_an_error():
    program = parse("x = T([3], f32); i = T([1], i64, values=[7]); r = aten.index_select.default(x, 0, i); return r")
    with pytest.raises(SessionError, match=r"^ONNX Runtime: .*Gather.*out of data bounds"):
        run(compiled(program), draw(program))


def test_root_cause_drops_wrappers_and_source_positions():
    outer = RuntimeError("\x1b[96mFailed to export\x1b[0m")
    outer.__cause__ = RuntimeError("/src/core/ops.cc:12 void ort::Op::Compute(int) const axis is bad")
    assert root_cause(outer) == "axis is bad"


def test_a_broken_rule_is_not_blamed_on_the_exporter(monkeypatch):
    op = aten.avg_pool2d_backward.default
    monkeypatch.setitem(RULES, op, dataclasses.replace(RULES[op], function=lambda grad, *_: grad.view(1000)))
    with pytest.raises(Declined, match=r"difftest could not rewrite aten\.avg_pool2d_backward"):
        compiled(parse(AVERAGE_POOL))


def test_a_slip_in_a_rewrite_is_a_fault_of_ours(monkeypatch):
    op = aten.avg_pool2d_backward.default
    monkeypatch.setitem(RULES, op, RULES[aten.silu_backward.default])
    with pytest.raises(TypeError) as raised:
        compiled(parse(AVERAGE_POOL))
    assert is_slip(raised.value)


def test_reading_the_memory_of_a_strided_input_is_declined():
    with pytest.raises(Declined, match="dense copies"):
        compiled(parse("x = T([2, 3], f32, stride=(1, 2)); r = aten.as_strided.default(x, [6], [1]); return r"))


def test_nothing_is_printed(capfd):
    check(BINDINGS["strides"])
    with pytest.raises(Unsupported):
        compiled(parse("x = T([3], bf16); r = aten.erf.default(x); return r"))
    assert capfd.readouterr() == ("", "")


def rewritten(text):
    program = parse(text)
    module, inputs = to_graph(program, "cpu"), draw(program)
    rewrite(module, inputs)
    return module, inputs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "text",
    [REWRITTEN["convolution"], "g = T([5], f16); x = T([5], f16); r = aten.gelu_backward.default(g, x); return r"],
)
def test_reused_tables_give_the_plain_exporters_model(text):
    for _ in range(2):  # the first export changes the tables that the next starts from
        export(*rewritten(BINDINGS["bool"]))
    fast = export(*rewritten(text))
    module, inputs = rewritten(text)
    names = [input_name(position) for position in range(len(inputs))]
    plain = torch.onnx.export(module.eval(), tuple(inputs), input_names=names, opset_version=OPSET, verbose=False)
    # The text leaves out only the stack traces that each node carries.
    assert fast.text() == dataclasses.replace(fast, model=plain.model_proto).text()
    assert list(fast.model.graph.initializer) == list(plain.model_proto.graph.initializer)


def test_the_registry_is_built_once(monkeypatch):
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    check(BINDINGS["bool"])
    before = vars(ONNXRegistry)["from_torchlib"]
    monkeypatch.setattr(ONNXRegistry, "_register", lambda *_: pytest.fail("the registry was rebuilt"))
    check(BINDINGS["bool"])
    assert vars(ONNXRegistry)["from_torchlib"] is before


def test_export_works_where_the_private_names_have_moved(monkeypatch):
    monkeypatch.setattr(caches, "_DECOMPOSITIONS", ("torch.onnx.moved", "table"))
    monkeypatch.setattr(caches, "_COMPOSITES", ("torch", "moved"))
    caches.exporter_knows.cache_clear()
    assert check(AVERAGE_POOL).notes
    caches.exporter_knows.cache_clear()
