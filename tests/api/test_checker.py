"""The public API, on a backend that is wrong for aten.neg alone."""

import subprocess
import sys

import psutil
import pytest
import torch

from difftest.api import Checker, Divergence, KnownIssueWarning, NothingCompared, UsageError
from difftest.aten import execute
from difftest.inputs import draw
from difftest.program import format_program, parse_program
from difftest.sources.tracing import trace

BACKEND = "compile:planted:wrong"
KNOWN = f'[[issue]]\nid = "old"\nreason = "Planted."\nbackend = "{BACKEND}"\nverdict = "mismatch"\ncases = "excused"\n'


@pytest.fixture(scope="module")
def checker(cli):
    with Checker(BACKEND, device="cpu", values="normal", known=cli.file(KNOWN, "known.toml")) as warm:
        yield warm


def test_a_right_row_passes_and_the_workers_stay(checker):
    results = checker.check_row("aten.sin.default", "((T([9], f32),), {})")
    assert {(found.backend, found.verdict) for found in results} == {("eager", "match"), (BACKEND, "match")}
    workers = set(psutil.Process().children())
    checker.check_row("aten.cos.default", "((T([9], f32),), {})")
    assert set(psutil.Process().children()) <= workers


def test_the_reason_is_the_assertions_message(checker):
    with pytest.raises(AssertionError, match=rf"mismatch on {BACKEND}, <lambda> .*1 of 3 elements differ.*got -2,"):
        checker.check_function(lambda x: -x, torch.tensor([1.0, 2.0, 3.0]))


def test_a_file_is_checked_and_a_known_issue_only_warns(checker, cli):
    program = "Program: {}\nx = T([8], f32)\nr = aten.neg.default(x)\nreturn r\n"
    with pytest.raises(Divergence) as raised:
        checker.check_traces(cli.file(program.format("new")))
    assert [found.backend for found in raised.value.results] == [BACKEND]
    with pytest.warns(KnownIssueWarning, match="old: seen in 1 case"):
        checker.check_program(program.format("excused"))


@pytest.mark.parametrize("text", ["", "x = T([2, 3], f32)\nr = aten.mm.default(x, x)\nreturn r"])
def test_a_check_that_compared_nothing_fails(checker, text):
    with pytest.raises(NothingCompared):
        checker.check_program(text)


def test_bad_input_is_no_verdict(checker):
    with pytest.raises(UsageError, match=r"unknown operator aten\.nope"):
        checker.check_row("aten.nope.default", "((T([9], f32),), {})")
    with pytest.raises(UsageError, match="line 1"):
        checker.check_program("x = T([4], f99)")
    for arguments in ({"backends": []}, {"backends": "eager", "fail_on": ()}, {"backends": "eager", "values": "odd"}):
        with pytest.raises(UsageError):
            Checker(**arguments)


def test_a_traced_program_computes_what_the_function_does(checker):
    layer = torch.nn.Linear(4, 6)

    def function(x, index):
        left, right = layer(x.mul_(2)).split(3, dim=1)
        largest = (left * right + torch.tensor([1.0, 2.0, 3.0])).max(dim=1).values
        return largest[index].to(torch.float64), torch.ones(2, device=x.device)

    x, index = torch.randn(4, 5).t()[1:], torch.tensor([3, 0])
    before = x.clone()
    program = parse_program(format_program(trace(function, (x, index), redraw=False)))
    assert checker.check_function(function, x, index, redraw=True)[-1].verdict == "match"
    assert torch.equal(x, before)
    assert (program.inputs[0][1].stride, program.inputs[0][1].offset) == ((1, 5), 1)
    values = execute(program, draw(program), "cpu")
    torch.testing.assert_close(tuple(values[name] for name in program.outputs), function(x, index))


@pytest.mark.parametrize(
    ("function", "examples", "words"),
    [
        (lambda x: x * x.sum().item(), [torch.ones(2)], "cannot be traced"),
        (lambda x: x, [torch.ones(2)], "calls no operator"),
        (lambda x: (x + 1).shape[0], [torch.ones(2)], "returns no tensor"),
        (torch.add, [torch.ones(2), 1], "must be tensors"),
        (torch.add, torch.ones(4).split(2), "share memory"),
        (torch.sin, [torch.ones(2**18 + 1)], "redraw=True"),
    ],
)
def test_a_function_that_no_program_equals_is_refused(function, examples, words):
    with pytest.raises(UsageError, match=words):
        trace(function, examples, redraw=False)


def test_importing_the_api_does_not_import_torch():
    code = "import sys, difftest.api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
