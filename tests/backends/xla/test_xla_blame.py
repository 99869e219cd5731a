"""Blame for planted and real faults of the XLA backend, and the reproducers that go with it."""

import math
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.core import Primitive
from jax.interpreters import mlir
from lab import investigate

from difftest.backend import Target
from difftest_backends.xla import Xla, decompositions
from difftest_backends.xla.memory import Memory
from difftest_backends.xla.passes import dumping, take_dump
from difftest_backends.xla.rules import RULES
from difftest_backends.xla.transfer import to_numpy

aten = torch.ops.aten
MAX_OF_MANY = f"x = T([15000], f32, values=[{'1.0, ' * 100}nan{', 2.0' * 99}])\nr = aten.max(x)\nreturn r"


@pytest.fixture(scope="module")
def xla():
    return Xla(Target())


@pytest.fixture
def plant_in_torch(monkeypatch):
    """Replaces one of torch's decompositions, where both the adapter and a script will find it."""
    table = torch._decomp._core_aten_decompositions_post_autograd()
    monkeypatch.setattr(torch._decomp, "_core_aten_decompositions_post_autograd", lambda: table)

    def plant(op, function):
        table[op] = function
        monkeypatch.setitem(decompositions._core(), op, function)
        decompositions.from_torch.cache_clear()

    yield plant
    decompositions.from_torch.cache_clear()


def run_here(script, inputs):
    scope = {"np": np, "inf": math.inf, "nan": math.nan}
    exec("\n".join([*script.imports, script.body]), scope)
    return scope["run"](inputs)


def test_torchs_decomposition_is_named_and_its_script_passes_once_it_is_mended(xla, plant_in_torch):
    right = decompositions.from_torch(aten.sinc.default)
    plant_in_torch(aten.sinc.default, lambda x: right(x) + 1)
    blame, lab = investigate(xla, "x = T([8], f32)\ny = aten.cos(x)\nr = aten.sinc_(y)\nreturn r")
    assert (blame.stage, blame.project) == ("decomposition", "pytorch")
    assert blame.detail == "torch's decomposition of aten.sinc.default"

    script, expected = xla.script(lab.program, lab.inputs(), blame), lab.inputs()[0].cos().sinc()
    assert script.arrays == "torch"
    torch.testing.assert_close(run_here(script, lab.inputs()), [expected + 1])
    plant_in_torch(aten.sinc.default, right)
    torch.testing.assert_close(run_here(script, lab.inputs()), [expected])


def test_the_inner_of_two_decompositions_is_named(xla, plant_in_torch):
    plant_in_torch(aten.sinc.default, lambda x: x.sin())
    plant_in_torch(aten.deg2rad.default, lambda x: x * (math.pi / 180) + x.sinc() - (x * math.pi).sin() / (x * math.pi))
    blame, _ = investigate(xla, "r = aten.deg2rad(T([8], f32, values=[0.3, 1.7]))\nreturn r")
    assert blame.detail == "torch's decomposition of aten.sinc.default"


def test_our_rule_is_named_as_ours(xla, monkeypatch):
    monkeypatch.setitem(RULES, aten.tanh.default, lambda site, x: jnp.sin(x))
    blame, _ = investigate(xla, "x = T([8], f32)\ny = aten.neg(x)\nz = aten.tanh(y)\nr = aten.exp(z)\nreturn r")
    assert (blame.stage, blame.project) == ("difftest", "difftest")
    assert blame.detail == "difftest's rule for aten.tanh.default: the fault is difftest's own, not XLA's"


def test_our_decomposition_is_named_as_ours(xla, monkeypatch):
    monkeypatch.setitem(decompositions.OURS, aten.sinc.default, lambda x: x.sin())
    blame, _ = investigate(xla, "r = aten.sinc(T([8], f32))\nreturn r")
    assert (blame.stage, blame.project) == ("difftest", "difftest")
    assert blame.detail.startswith("difftest's decomposition of aten.sinc.default")


def test_our_functionalisation_is_named_as_ours(xla, monkeypatch):
    monkeypatch.setattr(Memory, "write", lambda *_: None)
    blame, _ = investigate(xla, "x = T([8], f32)\ny = aten.neg(x)\nr = aten.exp_(y)\nreturn r")
    assert (blame.stage, blame.detail.partition(":")[0]) == ("difftest", "difftest's functionalisation")


def test_a_random_rule_is_not_taken_for_xlas_fault(xla, monkeypatch):
    right = RULES[aten.rand.default]
    monkeypatch.setitem(RULES, aten.rand.default, lambda *args: right(*args) + 5)
    blame, _ = investigate(xla, "r = aten.rand([4000])\nreturn r")
    assert blame.stage == "unknown"
    assert "NumPy cannot tell" in blame.detail


def test_a_library_fusion_is_named_and_its_script_needs_only_jax(xla):
    blame, lab = investigate(xla, MAX_OF_MANY)
    assert (blame.stage, blame.project, blame.culprit) == ("hlo-pass", "jax", "YNNPACK fusion of reduce_max")

    script = xla.script(lab.program, lab.inputs(), blame)
    assert "stablehlo.reduce" in script.files["stablehlo.mlir"]
    assert "ynn_fusion" in script.files["optimised.hlo"]
    head = ["import pickle, sys", "sys.modules.update(torch=None, difftest=None)", "import numpy as np"]
    source = "\n".join([*head, *script.imports, script.body, "print(run(pickle.load(sys.stdin.buffer))[0])"])
    inputs = pickle.dumps([to_numpy(x) for x in lab.inputs()])
    done = subprocess.run([sys.executable, "-c", source], input=inputs, capture_output=True, check=True)
    assert not math.isnan(float(done.stdout))


def test_an_hlo_pass_is_named(xla):
    blame, _ = investigate(xla, "r = aten.div.Tensor(T([8], f32, values=[2e38]), 3e38)\nreturn r")
    assert (blame.stage, blame.project, blame.culprit) == ("hlo-pass", "jax", None)
    assert blame.detail.startswith("XLA's pass algsimp")


def test_code_generation_is_named_with_its_primitive():
    options = {"xla_cpu_enable_fast_math": "true", "xla_cpu_fast_math_honor_nans": "false"}
    blame, _ = investigate(Xla(Target(options=options)), "r = aten.isnan(T([64], f32, values=[nan, 1.0]))\nreturn r")
    assert (blame.stage, blame.project) == ("codegen", "jax")
    assert blame.detail == "XLA's code for ne: the result is right without fast math"


def test_an_error_before_the_first_pass_is_put_down_to_lowering(xla, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("planted")

    broken = Primitive("broken")
    broken.def_abstract_eval(lambda x: x)
    mlir.register_lowering(broken, refuse)
    monkeypatch.setitem(RULES, aten.tanh.default, lambda site, x: broken.bind(x))
    blame, lab = investigate(xla, "r = aten.tanh(T([8], f32))\nreturn r")
    assert (lab.verdict, blame.stage) == ("error", "codegen")
    assert blame.detail.startswith("JAX's lowering")


def test_a_dump_that_breaks_off_names_the_next_pass(tmp_path):
    options = dumping(str(tmp_path), every_pass=True)
    jax.jit(lambda x: x / 3).lower(np.float32(1)).compile(compiler_options=options)
    files = sorted(tmp_path.iterdir())
    last = next(n for n, file in enumerate(files) if file.name.endswith(".before_algsimp.txt"))
    for file in files[last + 1 :]:
        file.unlink()
    assert take_dump(str(tmp_path)).stopped_in == "algsimp"
