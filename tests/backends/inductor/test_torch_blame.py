"""Faults planted in torch's real stages, and the stage that each is blamed on."""

import pytest
import torch
from lab import investigate
from torch._dynamo.output_graph import OutputGraph
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._inductor import config, decomposition, lowering
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, PatternMatcherPass, register_graph_pattern
from torch._inductor.virtualized import ops

from difftest.backend import Target
from difftest_backends.inductor import Inductor
from difftest_backends.inductor.blame import _first_guilty
from difftest_backends.inductor.switches import Part
from difftest_backends.kernels import Kernels
from difftest_backends.torch_compile import TorchCompile

aten = torch.ops.aten
CHAIN = "x = T([64], f32)\ny = aten.neg.default(x)\nz = aten.sin.default(y)\nr = aten.abs.default(z)\nreturn r"


@pytest.fixture(autouse=True)
def faults_stay_out_of_the_caches():
    with config.patch(fx_graph_cache=False), aot_config.patch(enable_autograd_cache=False):
        yield


def sin_to_cos(graph):
    for node in graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default


def blame_of(text=CHAIN, **target):
    return investigate(Inductor(Target(**target)), text)[0]


def plant_lowering(monkeypatch, function):
    monkeypatch.setitem(lowering.lowerings, aten.sin.default, function)


@pytest.mark.parametrize("make", [Inductor, lambda _: TorchCompile(Target(argument="aot_eager"))])
def test_dynamo(monkeypatch, make):
    real = OutputGraph.call_user_compiler

    def faulty(self, module, *args):
        sin_to_cos(module.graph)
        module.recompile()
        return real(self, module, *args)

    monkeypatch.setattr(OutputGraph, "call_user_compiler", faulty)
    blame, _ = investigate(make(Target()), CHAIN)
    assert (blame.stage, blame.project, blame.culprit) == ("dynamo", "pytorch-compile", None)
    assert 'backend="eager" fails' in blame.detail


def test_aot_autograd(monkeypatch):
    real = runtime_wrappers.RuntimeWrapper.post_compile

    def faulty(self, *args, **kwargs):
        run = real(self, *args, **kwargs)
        return lambda inputs: [output + 1 for output in run(inputs)]

    monkeypatch.setattr(runtime_wrappers.RuntimeWrapper, "post_compile", faulty)
    blame = blame_of()
    assert blame.stage == "aot-autograd"
    assert 'backend="aot_eager" fails' in blame.detail


def test_the_inner_of_two_decompositions(monkeypatch):
    table = decomposition.select_decomp_table()
    monkeypatch.setitem(table, aten.sin.default, lambda x: aten.tan.default(x) * aten.cos.default(x))
    monkeypatch.setitem(table, aten.tan.default, lambda x: x + 1)
    blame = blame_of()
    assert (blame.stage, blame.detail) == ("decomposition", "the decomposition of aten.tan.default")
    assert blame.culprit == blame.detail


def test_a_pass(monkeypatch):
    monkeypatch.setattr(post_grad, "reinplace_inplaceable_ops", lambda _, graph: sin_to_cos(graph))
    blame = blame_of()
    assert (blame.stage, blame.detail) == ("graph-pass", "the pass reinplace_inplaceable_ops in post_grad_passes")
    assert blame.culprit is None


def test_a_pattern(monkeypatch):
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(aten.sin.default, Arg()), pass_dict=patterns)
    def swap_sine(match, x):
        sin_to_cos(match.graph)

    monkeypatch.setattr(post_grad, "pass_patterns", [*post_grad.pass_patterns, patterns])
    blame = blame_of()
    assert (blame.stage, blame.detail) == ("graph-pass", "the pattern swap_sine in post_grad_passes")
    assert blame.culprit == blame.detail


def test_a_lowering(monkeypatch):
    plant_lowering(monkeypatch, lowering.make_pointwise(ops.cos))
    blame = blame_of()
    assert (blame.stage, blame.detail) == ("lowering", "the lowering of aten.sin.default")
    assert blame.culprit == blame.detail


def test_a_lowering_that_raises_only_with_dynamic_shapes(monkeypatch):
    real = lowering.lowerings[aten.sin.default]

    def faulty(x):
        if x.get_size()[0].free_symbols:
            raise ValueError("a size is symbolic")
        return real(x)

    plant_lowering(monkeypatch, faulty)
    blame = blame_of(variants=frozenset({"dynamic"}))
    assert (blame.stage, blame.detail) == ("lowering", "the lowering of aten.sin.default; only with dynamic shapes")


def test_vector_code(monkeypatch):
    monkeypatch.setattr(CppVecOverrides, "sin", CppVecOverrides.cos)
    blame = blame_of()
    assert (blame.stage, blame.culprit) == ("codegen", "the vector code for aten.sin.default")
    assert blame.detail == "the code for aten.sin.default: right with vectorisation off (cpp.simdlen=1)"


def test_code_that_no_switch_cures_is_not_blamed_on_the_lowering():
    text = "x = T([64], f32)\nr = aten.relu.default(x)\nreturn r"
    blame = blame_of(text, options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    assert blame.stage == "codegen"
    assert blame.detail == (
        "the code for aten.relu.default: the lowered loops are right when interpreted; "
        "only with the options cpp.inject_relu_bug_TESTING_ONLY"
    )


def test_loops_that_cannot_be_interpreted_leave_it_open(monkeypatch):
    plant_lowering(monkeypatch, lowering.make_pointwise(ops.cos))
    blame = blame_of("x = T([4, 4], f32)\ny = aten.mm.default(x, x)\nr = aten.sin.default(y)\nreturn r")
    assert (blame.stage, blame.culprit) == ("unknown", None)
    assert blame.detail.startswith("the lowering of aten.sin.default, or the code generated for it")


def test_the_search_keeps_every_part_that_it_cannot_clear():
    parts = [Part("pass", name) for name in "abcde"]
    answers = {1: False, 2: None, 3: True, 4: True}
    assert _first_guilty(parts, lambda _, kept: answers[len(kept)]) == parts[1:3]


def test_a_users_backend(tmp_path, monkeypatch):
    (tmp_path / "blamed_backend.py").write_text("def wrong(graph, inputs):\n    return lambda x: (x + 1,)\n")
    monkeypatch.syspath_prepend(tmp_path)
    blame, _ = investigate(TorchCompile(Target(argument="blamed_backend:wrong")), CHAIN)
    assert (blame.stage, blame.project) == ("backend", "other")
    assert blame.detail.startswith("blamed_backend:wrong")


def test_one_kernel_of_several(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text('import torch\nKERNELS = {"aten.neg.default": torch.neg, "aten.sin.default": torch.cos}\n')
    blame, _ = investigate(Kernels(Target(argument=str(path))), CHAIN)
    assert (blame.stage, blame.detail) == ("kernel", "the kernel for aten.sin.default in mine.py")
    assert blame.culprit == blame.detail
