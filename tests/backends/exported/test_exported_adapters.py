"""OpenVINO, IREE and TVM, and the base that they share, in this process."""

import pytest
import torch
from lab import check, investigate
from model_lab import check_model, model_file

from difftest.backend import Absent, Blame, Target, Unavailable
from difftest.program import parse_program
from difftest_backends.iree import Iree
from difftest_backends.openvino import OpenVino
from difftest_backends.torch_compile import TorchCompile
from difftest_backends.tvm import Tvm

aten = torch.ops.aten
SINE = "x = T([5], f32)\nr = aten.sin.default(x)\nreturn r"


@pytest.fixture(scope="module", params=[OpenVino, Iree, Tvm])
def backend(request):
    return request.param(Target())


@pytest.fixture
def openvino():
    """The quickest to compile, for what the base alone does."""
    return OpenVino(Target())


def test_every_kind_of_input_and_output_crosses_over(backend):
    outcome = check(
        backend,
        """
        unread = T([2], f32)
        x = T([3, 4], f32, stride=(1, 3))
        w = T([4], f32, constant=True)
        s = T([], f32)
        h = T([5], bf16)
        u = T([5], u8)
        b = T([5], b8)
        a = aten.mul.Tensor(x, w)
        r = aten.mul.Tensor(a, s)
        aten.relu_.default(x)
        g = aten.neg.default(h)
        v = aten.maximum.default(u, u)
        c = aten.logical_not.default(b)
        return r, g, v, c, s
        """,
    )
    assert outcome.verdict == "match", outcome.reason


def test_a_write_to_an_inputs_shape_is_made(openvino):
    assert check(openvino, "x = T([5], f32)\nr = aten.unsqueeze_.default(x, 0)\nreturn r").verdict == "match"


def test_a_number_comes_back_as_a_number(openvino):
    assert check(openvino, "x = T([1], f32)\nr = aten._local_scalar_dense.default(x)\nreturn r").verdict == "match"


def test_a_program_that_reads_a_layout_is_not_given_dense_copies(openvino):
    outcome = check(openvino, "x = T([2, 3], f32, stride=(1, 2))\nr = aten.as_strided.default(x, [4], [1])\nreturn r")
    assert outcome.verdict == "skipped" and "dense copies" in outcome.reason


def test_it_computes_in_the_cases_precision_or_says_that_it_cannot(backend):
    product = "a = T([16, 64], f32)\nb = T([64, 16], f32)\nr = aten.mm.default(a, b)\nreturn r"
    assert check(backend, product).verdict == "match"
    wide = check(backend, "x = T([5], f64)\nr = aten.mul.Tensor(x, x)\nreturn r")
    if isinstance(backend, OpenVino):
        assert wide.verdict == "unsupported" and "no FP64" in wide.reason
    else:
        assert wide.verdict == "match", wide.reason


def test_a_lacking_operator_is_unsupported_and_named(backend):
    outcome = check(backend, "x = T([5], f32)\nr = aten.special_airy_ai.default(x)\nreturn r")
    assert outcome.verdict == "unsupported" and "special_airy_ai" in outcome.reason


def test_the_code_has_the_kernel_and_is_the_same_each_time(backend):
    first, second = (backend.compile(parse_program(SINE), [torch.ones(5)]).code for _ in range(2))
    assert first == second
    assert {OpenVino: "# compiled\n%0 = Input", Iree: ".globl", Tvm: "llvm.sin"}[type(backend)] in first


def test_a_model_runs_with_its_weights(backend, tmp_path):
    init = "self.linear, self.norm = nn.Linear(8, 6), nn.LayerNorm(6)"
    outcome = check_model(backend, model_file(tmp_path, "return self.norm(self.linear(x).relu())", init=init))
    assert outcome.verdict == "match", outcome.reason


def test_the_script_runs_the_compiler_without_difftest(backend):
    text = "x = T([3], f32)\nw = T([3], f32, constant=True)\nr = aten.mul.Tensor(x, w)\naten.neg_.default(x)\nreturn r"
    inputs = [torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5, 6])]
    script = backend.script(parse_program(text), inputs, Blame())
    source, names = "\n".join([*script.imports, script.body]), {}
    assert "difftest" not in source
    exec(source, names)
    assert [y.tolist() for y in names["run"](inputs)] == [[4, 10, 18]]
    assert inputs[0].tolist() == [-1, -2, -3]


def test_the_script_of_openvinos_own_dynamo_backend_bars_its_telemetry_too():
    script = TorchCompile(Target(argument="openvino")).script(parse_program(SINE), [torch.ones(5)], Blame())
    assert script.body.index('sys.modules["openvino_telemetry"] = None') < script.body.index("torch.compile(f")


def test_a_bad_option_and_a_gpu_are_refused(backend):
    with pytest.raises(Unavailable, match=r"bad --option.*nonsense"):
        type(backend)(Target(options={"nonsense": "1"}))
    with pytest.raises(Absent, match="--device cpu"):
        type(backend)(Target(device="cuda"))


def as_cosine(exported):
    return exported.run_decompositions({aten.sin.default: aten.cos.default})


def test_a_wrong_translation_is_the_importers(backend, monkeypatch):
    convert = backend.module.convert
    monkeypatch.setattr(backend.module, "convert", lambda exported: convert(as_cosine(exported)))
    blame, _ = investigate(backend, SINE)
    assert (blame.stage, blame.project) == ("importer", type(backend).__name__.lower())


def test_a_wrong_dtype_is_the_importers_even_if_openvino_has_no_reference_for_the_op(openvino, monkeypatch):
    convert, narrow = openvino.module.convert, {aten.sin.default: lambda x: x.int().cumsum(0)}
    monkeypatch.setattr(openvino.module, "convert", lambda exported: convert(exported.run_decompositions(narrow)))
    blame, lab = investigate(openvino, SINE)
    assert (lab.result.kind, blame.stage) == ("dtype", "importer")
    assert lab.notebook.experiments["OpenVINO's reference operators"].fails is None


def test_wrong_code_is_the_compilers(backend, monkeypatch):
    class Wrong(backend.module.Compiled):
        def __init__(self, converted, threads, options):
            super().__init__(converted, threads, options)
            self.sign = 1 if options else -1  # another code generator is chosen by an option

        def fetch(self, result):
            return [self.sign * y for y in super().fetch(result)]

    monkeypatch.setattr(backend.module, "Compiled", Wrong)
    assert investigate(backend, SINE)[0].stage == "compiler"


@pytest.mark.parametrize(("step", "stage"), [("convert", "importer"), ("Compiled", "compiler")])
def test_a_failure_that_names_no_lack_is_an_error_of_its_step(openvino, monkeypatch, step, stage):
    def fail(*arguments):
        raise RuntimeError("index 4 is out of range")

    monkeypatch.setattr(openvino.module, step, fail)
    blame, lab = investigate(openvino, SINE)
    assert (lab.verdict, lab.result.message, blame.stage) == ("error", f"the {stage}: index 4 is out of range", stage)


def test_a_wrong_decomposition_is_torchs(openvino, monkeypatch):
    monkeypatch.setattr(openvino.module, "decompositions", lambda: {aten.sin.default: aten.cos.default})
    blame, _ = investigate(openvino, SINE)
    assert (blame.stage, blame.project) == ("decomposition", "pytorch-compile")
