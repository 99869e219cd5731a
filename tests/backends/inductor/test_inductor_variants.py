"""The two builds of real kernels, freezing, and what counts as generated code."""

import re
import shutil
import subprocess

import pytest
import torch
from lab import check, investigate
from torch._inductor import codecache, config, cpp_builder, freezing
from torch._inductor.utils import fresh_cache
from torch.utils._python_dispatch import _disable_current_modes

from difftest.backend import Target
from difftest.inputs import draw
from difftest.program import parse_program
from difftest_backends.common.dynamo import compiling
from difftest_backends.inductor import Inductor, build, classify
from difftest_backends.inductor.switches import survey

KERNELS = {
    "pointwise": "x = T([37], f32)\ns = aten.sin.default(x)\nr = aten.addcmul.default(x, s, x)\nreturn r",
    "reduction": "x = T([5, 67], f32)\nv, m = aten.var_mean.correction(x, [1])\nreturn v, m",
    "vectorised f16": "x = T([3, 70], f16)\nr = aten._softmax.default(x, 1, False)\nreturn r",
    "checked index": "x = T([9, 20], f32)\ni = T([4], i64)\nr = aten.index_select.default(x, 0, i)\nreturn r",
}
FOLDS = """x = T([4, 32], f32)
w = T([32], f32, constant=True)
e = aten.exp.default(w)
r = aten.mul.Tensor(x, e)
return r
"""


def inductor(*variants, **options):
    return Inductor(Target(threads=1, variants=frozenset(variants), options=options))


def compiled(backend, text):
    program = parse_program(text)
    return backend.compile(program, draw(program))


@pytest.fixture(scope="module")
def builds():
    quick, stock = inductor(), inductor("stock")
    assert stock.versions()["C++ build"] == "stock"
    if quick.versions()["C++ build"] != "quick":
        pytest.skip("this compiler loads no plugins")
    return quick, stock


def library_of(backend, text, monkeypatch):
    """The file that Inductor loads for the program's one kernel, and the executable."""
    sources, fell_back = [], build.Build.fell_back
    with monkeypatch.context() as patch:
        patch.setattr(build.Build, "fell_back", lambda self: sources.extend(self.sources) or fell_back(self))
        executable = compiled(backend, text)
    (source,) = sources
    with open("/proc/self/maps") as maps:
        assert str(source.with_suffix(".so")) in maps.read()
    return source.with_suffix(".so"), executable


def functions_in(library):
    """Each function's instructions, without the addresses that the linker chose, or its padding."""
    command = ["objdump", "-d", "--no-show-raw-insn", "--no-addresses", "-j", ".text", library]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    text = re.sub(r"-?0x[0-9a-f]+\(%rip\)(.*?)\s*#.*", r"DATA\1", text).replace("@plt", "")
    text = re.sub(r"(?m)^\t(?:(?:data16|cs) )*(?:nop\w*|xchg +%ax,%ax|int3)\b.*\n", "", text)
    return {name: body.splitlines() for name, body in re.findall(r"(?m)^<(.+)>:\n((?:\t.*\n)*)", text)}


def kernel_code(library):
    """The kernel, and every function of the file that it can reach."""
    functions, found, pending = functions_in(library), {}, ["kernel"]
    while pending:
        name = pending.pop()
        # The formatter of a failed check's message is the one function that is compiled apart, on purpose.
        if name in functions and name not in found and "_str_wrapper" not in name:
            found[name] = functions[name]
            pending += re.findall(r"<([^+>]+)", "\n".join(found[name]))
            pending += [other for other in functions if other.startswith(f"{name}.")]
    return found


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
@pytest.mark.parametrize("name", KERNELS)
def test_both_builds_give_the_same_machine_code(builds, name, monkeypatch):
    (quick, executable), (stock, _) = (library_of(backend, KERNELS[name], monkeypatch) for backend in builds)
    assert quick.with_suffix(".cpp").read_text() == stock.with_suffix(".cpp").read_text()
    assert quick.with_suffix(".quick").exists() and not stock.with_suffix(".quick").exists()
    assert executable.notes == [] and executable.executed_as == "generated"
    ours, theirs = kernel_code(quick), kernel_code(stock)
    assert len(ours["kernel"]) > 20
    assert ours == theirs


def test_a_failed_check_says_the_same_in_both_builds(builds):
    messages = []
    for backend in builds:
        with pytest.raises(RuntimeError, match="index out of bounds") as raised:
            compiled(backend, KERNELS["checked index"]).run([torch.ones(9, 20), torch.full([4], 9)])
        messages.append(re.sub(r"/\S+\.cpp", "", str(raised.value)))
    assert messages[0] == messages[1]


def test_the_stock_build_has_no_short_cut_in_a_process_that_had_them(builds):
    for backend, is_stock in zip(builds, (False, True), strict=True):
        compiled(backend, KERNELS["pointwise"])
        assert (cpp_builder.run_compile_cmd.__module__ == cpp_builder.__name__) == is_stock
        assert (codecache._precompile_header.__module__ == codecache.__name__) == is_stock
    assert config.cpp.vec_isa_ok is None


def test_a_kernel_that_fell_back_is_noted_even_when_it_comes_from_the_cache(builds, monkeypatch):
    with fresh_cache():
        with monkeypatch.context() as patch:
            patch.setattr(build, "succeeds", lambda *_: False)
            first = check(builds[0], KERNELS["pointwise"])
        again = check(builds[0], KERNELS["pointwise"])
    assert first.verdict == "match" and "Inductor's own command" in first.ran_as and again.ran_as == first.ran_as


@pytest.mark.parametrize("options", [{"cpp_wrapper": "true"}, {"cpp_cache_precompile_headers": "false"}])
def test_options_that_leave_no_short_cut_are_recorded_as_stock(options):
    assert inductor(**options).versions()["C++ build"] == "stock"


@pytest.mark.parametrize("backend", [lambda: inductor(freezing="true"), lambda: inductor("freezing")])
def test_freezing_folds_the_constants(backend):
    code = compiled(backend(), FOLDS).code
    assert "_frozen_param" in code and not re.search(r"exp(_u20)?\(", code)
    assert check(backend(), FOLDS + "Call: x = T([6, 32], f32)").verdict == "match"
    assert not config.freezing and torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FOLDS.replace(", constant=True", ""), "nothing to freeze"),
        (FOLDS.replace("default(w)", "default(x)"), "nothing to freeze"),
        ("Mode: train\n" + FOLDS, "the case trains"),
    ],
    ids=["no constant", "unused constant", "train"],
)
def test_what_cannot_be_frozen_is_skipped(text, reason):
    outcome = check(inductor("freezing"), text)
    assert outcome.verdict == "skipped" and reason in outcome.reason


def test_a_fault_in_freezing_is_blamed_and_reproduced(monkeypatch):
    fold = freezing.constant_fold

    def wrongly(module, *args, **kwargs):
        fold(module, *args, **kwargs)
        with _disable_current_modes():
            for node in module.graph.find_nodes(op="get_attr"):
                setattr(module, node.target, torch.full_like(getattr(module, node.target), 7))

    monkeypatch.setattr(freezing, "constant_fold", wrongly)
    backend, program = inductor("freezing"), parse_program(FOLDS)
    assert check(backend, FOLDS).verdict == "mismatch"
    blame, _ = investigate(backend, FOLDS)
    assert "only with the options freezing" in blame.detail
    inputs = draw(program)
    script, names = backend.script(program, inputs, blame), {}
    torch._dynamo.reset()
    with config.patch(freezing=False), torch.compiler.config.patch(force_disable_caches=False):
        exec("\n".join([*script.imports, script.body]), names)
        torch.testing.assert_close(names["run"](inputs)[0], inputs[0] * 7)


@pytest.mark.parametrize("cpp_wrapper", [False, True])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("r = aten.sin.default(x)", "generated"),
        ("r = aten.mm.default(x, x)", "library"),
        ("r, i = aten.sort.default(x)", "library"),
        ("r = aten.linalg_matrix_exp.default(x)", "library"),
        ("r = aten.t.default(x)", "view"),
    ],
)
def test_real_code_is_classified_under_either_wrapper(call, expected, cpp_wrapper):
    program = parse_program(f"x = T([4, 4], f32)\n{call}\nreturn r")

    def compile_it():
        with compiling(program, "cpu", options={"cpp_wrapper": cpp_wrapper}) as run:
            run(draw(program))

    builds_nothing = survey(compile_it, is_one_graph=True)
    assert ("inductor_entry_impl" in builds_nothing.code) == cpp_wrapper
    assert classify(builds_nothing.code) == expected
