"""Inductor's real code for a pretended card: right where it is right, and each kind of planted fault is found."""

import json
import re
import runpy
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from lab import check, investigate
from model_lab import check_model, model_file
from torch._inductor import decomposition
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from difftest.backend import Blame, Target, Unavailable
from difftest.inputs import draw
from difftest.program import parse_program
from difftest.results.combining import combined
from difftest.results.outcomes import Outcome
from difftest_backends.inductor import Inductor
from difftest_backends.inductor.gpu_sim import SIMULATION, kernel

WRONG = Path(__file__).parents[2] / "programs" / "wrong-inductor-gpu.prog"
SINE = "x = T([1000], f32)\nr = aten.sin.default(x)\nreturn r"
RIGHT = {
    "bf16": "x = T([5, 67], bf16)\ng = aten.gelu.default(x)\nv, m = aten.var_mean.correction(g, [1])\nreturn v, m",
    "a scan over several programs": "x = T([20000], f32)\nr = aten.cumsum.default(x, 0)\nreturn r",
    "atomics": "x = T([9], f32)\ni = T([8], i64)\ns = T([8], f32)\nr = aten.scatter_add.default(x, 0, i, s)\nreturn r",
    "indices": "x = T([3, 3000], f16)\nv, i = aten.max.dim(x, 1)\nreturn v, i",
    "real constants": "x = T([6], i64)\nz = aten.mul.Tensor(x, 0)\nr = aten.sub.Tensor(z, x)\nreturn r",
    "inline PTX": "x = T([99], f32)\nr = aten.atan.default(x)\nreturn r",
    "random": "x = T([4000], f32)\nr, mask = aten.native_dropout.default(x, 0.25, True)\nreturn r, mask",
    "statistics that are f32 on CUDA": """x = T([3, 8], f16)
y, mean, rstd = aten.native_layer_norm.default(x, [8], None, None, 1e-05)
return y, mean, rstd""",
    "a library call": """x = T([2, 3, 8, 8], f16, stride=(192, 1, 24, 3))
w = T([4, 3, 3, 3], f16)
c = aten.convolution.default(x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
r = aten.relu.default(c)
return r""",
}


def simulated(*variants, **options):
    return Inductor(Target(threads=1, variants=frozenset({"gpu-sim", *variants}), options=options))


@pytest.fixture(scope="module")
def backend():
    return simulated()


@pytest.fixture(autouse=True)
def no_cached_graphs():
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield


@pytest.fixture
def edit_kernels(monkeypatch):
    """Plants a fault in the text of each kernel."""

    def plant(pattern, replacement):
        make = kernel.Kernel.__init__

        def edited(self, name, source, current):
            make(self, name, re.sub(pattern, replacement, source), current)

        monkeypatch.setattr(kernel.Kernel, "__init__", edited)
        PyCodeCache.cache_clear()

    yield plant
    PyCodeCache.cache_clear()


@pytest.mark.parametrize("name", RIGHT)
def test_right_code_matches(backend, name):
    outcome = check(backend, RIGHT[name])
    assert (outcome.verdict, outcome.executed_as) == ("match", "generated"), outcome.reason
    assert "simulated" in outcome.ran_as


def test_the_code_is_that_for_a_card_and_the_pretence_ends_with_the_call(backend):
    before = AsyncCompile.triton, torch.cuda.get_device_properties, torch.accelerator.current_accelerator()
    program = parse_program(SINE)
    code = backend.compile(program, draw(program)).code
    assert "empty_strided_cuda((1000, )" in code and "cc=90" in code and "cpp_fused" not in code
    assert (AsyncCompile.triton, torch.cuda.get_device_properties, torch.accelerator.current_accelerator()) == before
    assert "cpp_fused" in Inductor(Target(threads=1)).compile(program, draw(program)).code


def test_each_candidate_is_judged_and_the_reproducer_picks_the_wrong_one(backend, edit_kernels, monkeypatch, tmp_path):
    assert check(backend, SINE).verdict == "match"
    assert SIMULATION.run.candidate == SIMULATION.run.candidates - 1 > 0
    edit_kernels(r"(tl\.store\(out_ptr0 \+ \(x0\), tmp\d+)", r"\1 + (XBLOCK == 128)")
    blame, lab = investigate(backend, SINE)
    assert lab.result.candidate and f"candidate {lab.result.candidate + 1} of" in lab.result.reason
    assert blame.stage == "codegen"
    body = backend.script(lab.program, lab.inputs(), blame).body
    monkeypatch.setattr(CachingAutotuner, "__init__", CachingAutotuner.__init__)
    (script := tmp_path / "choosing.py").write_text(body[body.index("from torch._ind") : body.index("def run(")])
    runpy.run_path(script)
    PyCodeCache.cache_clear()
    assert (check(backend, SINE).verdict, SIMULATION.run.candidates) == ("mismatch", 1)


@pytest.mark.parametrize(("access", "words"), [("load", "loads element 1,023 of in_ptr0"), ("store", "stores to")])
def test_a_lost_mask_is_a_finding_though_the_values_are_right(backend, edit_kernels, access, words):
    edit_kernels(rf"(tl\.{access}\(.*), xmask", r"\1, None")
    outcome = check(backend, SINE)
    assert (outcome.verdict, outcome.kind) == ("mismatch", "out of bounds") and words in outcome.reason


def test_a_kernel_that_only_the_compiler_refuses_is_an_error(backend, edit_kernels):
    edit_kernels(r"(    tl\.store)", r"    for _ in range(2):\n        xoffset = xindex\n\1")
    outcome = check(backend, SINE)
    assert (outcome.verdict, outcome.phase) == ("error", "compiling") and "Loop-carried variable" in outcome.reason


def test_what_only_a_stand_in_may_explain_is_inconclusive(backend, edit_kernels):
    text = "x = T([8], f32, values=[2.0])\nr = aten.exp2.default(x)\nreturn r"
    edit_kernels(r"(libdevice\.exp2\(tmp\d\))", r"tl.where(\1 > 4, 4.0, 0.0)")
    outcome = check(backend, text)
    assert (outcome.verdict, outcome.kind) == ("inconclusive", "stand-in") and "2 ULP higher" in outcome.reason
    assert combined([Outcome("match"), outcome]).verdict == "inconclusive"
    assert check(backend, text.replace("2.0", "1.0")).verdict == "mismatch"


def test_a_decomposition_that_is_wrong_on_cuda_alone_is_blamed(backend, monkeypatch):
    def wrong(x):
        return x.cos() if x.is_cuda else NotImplemented

    monkeypatch.setitem(decomposition.fast_random_decomps(), torch.ops.aten.sin.default, wrong)
    assert investigate(backend, SINE)[0].detail == "the decomposition of aten.sin.default"


def test_a_models_backward_kernel_is_named_with_dynamic_shapes(monkeypatch, tmp_path):
    calls = "def get_calls():\n    return [[torch.randn(n, 8)] for n in (4, 9)]"
    path = model_file(tmp_path, "return self.up(x).sin().softmax(0)", init="self.up = nn.Linear(8, 6)", more=calls)
    backend = simulated("dynamic")
    right = check_model(backend, path, "train")
    assert (right.verdict, right.graphs, right.kernels_unjudged) == ("match", 1, 0) and right.kernels_judged > 4
    monkeypatch.setattr(TritonKernelOverrides, "cos", staticmethod(lambda x: f"(tl_math.cos({x}) * 0.9)"))
    wrong = check_model(backend, path, "train")
    assert (wrong.verdict, wrong.where["stage"]) == ("mismatch", "codegen")
    assert re.match(r"triton_\w+cos", wrong.where["kernel"])
    assert backend.model_script(Blame()).device == "cuda"


def test_a_call_that_only_the_cpu_takes_is_no_finding(backend):
    outcome = check(
        backend,
        "a = T([3, 5], f8e4m3fn)\nb = T([5, 7], f8e4m3fn)\ns = T([], f32)\n"
        "r = aten._scaled_mm.default(a, b, s, s, None, None, f32)\nreturn r",
    )
    assert outcome.verdict == "skipped" and "eager does not take it on CUDA" in outcome.reason


def test_what_needs_a_real_card_is_refused(backend, tmp_path):
    casts = check_model(backend, model_file(tmp_path, "with torch.autocast('cpu'):\n    return x @ x.T"))
    assert casts.verdict == "skipped" and "autocast casts other operators on CUDA" in casts.reason
    with pytest.raises(Unavailable, match="max-autotune needs a real card"):
        simulated("max-autotune")
    with pytest.raises(Unavailable, match="the option cpp_wrapper needs a real card"):
        simulated(cpp_wrapper="true")


def test_tritons_own_switch_to_its_interpreter_makes_no_finding(backend, monkeypatch, cli):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert check(backend, SINE.replace("1000", "999")).verdict == "match"
    run = cli.run(SINE, "--backends", "inductor+gpu-sim")
    assert run.status == 2 and "TRITON_INTERPRET" in run.stderr


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the bugs are those of torch 2.13")
def test_bugs_of_the_gpu_code_alone_are_found_and_get_a_script_for_a_card(cli):
    run = cli.run(WRONG, "--backends", "inductor,inductor+gpu-sim", "--values", "normal")
    verdicts = {(r["backend"], r["verdict"], r["simulated"], r["time_us"] is None) for r in run.results}
    assert verdicts - {("eager", "match", False, False)} == {
        ("inductor", "match", False, False),
        ("inductor+gpu-sim", "mismatch", True, True),
    }
    assert len(run.results) == 6 and {r["device"] for r in run.results} == {"cpu"}
    assert cli("triage", run.out, "--budget", "5s").stdout.count("not yet confirmed on a card") == 2
    (folder,) = run.out.glob("findings/*signbit*")
    assert "T([1], f64, values=[-0.0])" in (folder / "reduced.prog").read_text()
    assert json.loads((folder / "finding.json").read_text())["blame"]["stage"] == "codegen"
    script = (folder / "repro.py").read_text()
    assert "not yet confirmed on a card" in script and "device='cuda'" in script
    # The script's own code, with the simulation for a card, shows the bug.
    (folder / "here.py").write_text(
        script.replace("'cuda'", "'cpu'")
        .replace("import torch\n", "import torch\nfrom difftest_backends.inductor.gpu_sim import SIMULATION\n")
        .replace("actual = ", "with SIMULATION.active():\n    actual = ")
    )
    done = subprocess.run([sys.executable, folder / "here.py"], capture_output=True, text=True)
    assert (done.returncode, "actual:   [False]" in done.stdout) == (1, True), done.stderr
