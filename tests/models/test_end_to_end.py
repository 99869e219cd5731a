"""The first check, and the search for the first wrong value, on backends that are not looked into."""

import pytest
import torch
from model_lab import BLOCKS, check_draws, check_model, model_file

from difftest.backend import Executable, Target, execute
from difftest.models import judging
from difftest_backends.kernels import Kernels
from difftest_backends.ort import OnnxRuntime
from difftest_backends.torch_compile import TorchCompile
from difftest_backends.xla import Xla

aten = torch.ops.aten
LAYERS = "self.layers = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(8, 8), nn.Tanh())))"


def kernels(folder, forward, init="pass"):
    path = model_file(folder, forward, init=init, name="new.py", more="ModelNew = Model")
    return Kernels(Target(argument=str(path)))


@pytest.mark.parametrize(
    ("forward", "verdict", "words"),
    [
        ("return x.clamp(min=0)", "match", None),
        ("return x.relu_().clone().add_(x.mul_(2), alpha=0)", "mismatch", "input 0 was changed"),
        ("return x", "mismatch", "shares storage with input 0"),
        ("return torch.empty_like(x).fill_(7)", "mismatch", "32 of 32 elements differ"),
        ("return x.relu().double()", "mismatch", "is f64[4, 8]; in eager it is f32[4, 8]"),
        ("return x.relu(), 1", "mismatch", "missing"),
        ("raise ValueError('no kernel')", "error", "no kernel"),
    ],
)
def test_model_new_is_held_to_all_that_a_caller_sees(tmp_path, forward, verdict, words):
    outcome = check_model(kernels(tmp_path, forward), model_file(tmp_path, "return x.relu()", "[torch.rand(4, 8)]"))
    assert outcome.verdict == verdict and (words is None or words in outcome.reason), outcome.reason


@pytest.mark.parametrize(
    "forward",
    ["return x.clone()", "self.kept = getattr(self, 'kept', x.relu())\nreturn self.kept.clone()"],
    ids=["right only for positive values", "remembers its first answer"],
)
def test_new_values_show_what_the_files_own_hide(tmp_path, forward):
    path = model_file(tmp_path, "return x.relu()", "[torch.rand(4, 8)]")
    outcomes = check_draws(kernels(tmp_path, forward), path, draws=[("normal", 0), ("special", 0)])
    assert [outcome.verdict for outcome in outcomes] == ["match", "mismatch"]


def test_model_new_cannot_find_eagers_result_in_its_process(tmp_path):
    forward = """
        import gc
        found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (4, 13)]
        return found[-1].clone() if found else x.new_zeros(4, 13)
    """
    path = model_file(tmp_path, "return self.fc(x)", init="self.fc = nn.Linear(8, 13)")
    assert check_model(kernels(tmp_path, forward), path).verdict == "mismatch"


def test_model_new_gets_the_weights_under_its_own_names_and_its_gradients_are_judged(tmp_path):
    path = model_file(tmp_path, "return self.fc(x)", init="self.fc = nn.Linear(8, 3)")
    init = "self.w, self.b = nn.Parameter(torch.empty(3, 8)), nn.Parameter(torch.empty(3))"
    assert check_model(kernels(tmp_path, "return x @ self.w.T + self.b", init), path, "train").verdict == "match"
    wrong = check_model(kernels(tmp_path, "return x @ self.w.T + self.b.detach()", init), path, "train")
    assert (wrong.kind, wrong.where["tensor"]) == ("absent gradient", "the gradient of fc.bias")


def test_a_model_with_python_state_starts_afresh_for_each_draw(tmp_path):
    path = model_file(tmp_path, "self.count += 1\nreturn x * self.count", init="self.count = 0")
    outcomes = check_draws(TorchCompile(Target(argument="eager")), path, draws=[("normal", 0), ("special", 0)])
    assert [outcome.verdict for outcome in outcomes] == ["match", "match"]


def test_the_first_wrong_value_of_any_dynamo_backend_is_placed(tmp_path):
    @torch._dynamo.register_backend
    def wrong_third_tanh(module, inputs):
        [node for node in module.graph.nodes if node.target is torch.tanh][2].target = torch.cos
        module.recompile()
        return module.forward

    path = model_file(tmp_path, "return self.layers(x)", init=LAYERS)
    outcome = check_model(TorchCompile(Target(argument="wrong_third_tanh")), path)
    where = outcome.where
    assert (where["module"], where["stage"], where["source"]) == ("layers.5", "backend", f"{path}:10")


@pytest.mark.parametrize("adapter", [Xla, OnnxRuntime])
def test_an_exported_model_keeps_its_state_and_takes_other_sizes(tmp_path, adapter):
    init = f"{LAYERS}\nself.register_buffer('total', torch.zeros(8))"
    calls = "def get_calls():\n    return [[torch.randn(n, 8), 0.5] for n in (4, 4, 6)]"
    forward = "self.total += x.sum(0)\nreturn self.layers(x) * rest[0] + self.total, 3"
    path = model_file(tmp_path, forward, init=init, more=calls)
    outcome = check_model(adapter(Target()), path)
    assert (outcome.verdict, outcome.calls) == ("match", 3), outcome.reason
    assert check_model(adapter(Target()), path, "train").verdict == "unsupported"


class WrongThirdTanh:
    """It takes programs only. If it is `fused`, it is wrong only where that result is no output."""

    keeps_layout, has_sparse, variants = False, False, frozenset()

    def __init__(self, fused=False):
        self.fused = fused

    def compile(self, program, inputs):
        assert [spec.constant for _, spec in program.inputs] == [True] * 8 + [False]
        index = [n for n, call in enumerate(program.calls) if call.op == "aten.tanh.default"][2]
        is_wrong = not (self.fused and program.calls[index].target in program.outputs)

        def run(tensors):
            names = execute(
                program, tensors, "cpu", lambda n, op, a, k: op(*a, **k) * (0.9 if n == index and is_wrong else 1)
            )
            return [names[name] for name in program.outputs]

        return Executable(run)


def test_the_first_wrong_value_of_an_exported_model_is_placed_unless_asking_hides_it(tmp_path):
    path = model_file(tmp_path, "return self.layers(x)", init=LAYERS)
    where = check_model(WrongThirdTanh(), path).where
    assert (where["module"], where["kernel"], where["stage"]) == ("layers.5", "aten.tanh.default", "backend")
    hidden = check_model(WrongThirdTanh(fused=True), path)
    assert hidden.verdict == "mismatch" and "no operator is wrong once" in hidden.reason


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2**-22, "match"), (1.002, "inconclusive"), (1.1, "mismatch")])
def test_a_model_too_large_to_analyse_passes_only_if_it_is_plainly_right(tmp_path, monkeypatch, factor, verdict):
    monkeypatch.setattr(judging, "_QUICK", 0)
    monkeypatch.setattr(judging, "_AFFORDABLE", 0)
    path = model_file(tmp_path, "return self.layers(x)", init=LAYERS)
    backend = kernels(tmp_path, f"return self.layers(x) * {factor}", LAYERS)
    assert check_model(backend, path).verdict == verdict


def test_zeros_do_not_pass_for_a_deep_model_in_bf16(tmp_path):
    assert check_model(kernels(tmp_path, "return x * 0"), BLOCKS).verdict == "mismatch"


def test_eager_is_judged_kernel_by_kernel(tmp_path):
    library = torch.library.Library("faulty", "DEF")
    library.define("halve(Tensor x) -> Tensor")
    library.impl("halve", lambda x: x / (2 if x.dtype == torch.float64 else 3), "CPU")
    assert check_model(None, BLOCKS).kernels_judged == 30
    wrong = check_model(None, model_file(tmp_path, "return torch.ops.faulty.halve(x.sin())"))
    assert (wrong.verdict, wrong.where["stage"], wrong.where["kernel"]) == ("mismatch", "eager", "faulty.halve.default")


def test_a_model_that_returns_nothing_comparable_does_not_pass(tmp_path):
    outcome = check_model(kernels(tmp_path, "return {1}"), model_file(tmp_path, "return {x.sum().item()}"))
    assert outcome.verdict == "inconclusive"
