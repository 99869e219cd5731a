import json
from collections import Counter

import pytest

from difftest.errors import UsageError
from difftest.fuzz.corpus import read_corpus, write_corpus
from difftest.fuzz.planning import Planner, Wishes
from difftest.fuzz.steering import Steering, kernel_kinds
from difftest.program import Program, case_id, parse_program
from difftest.results import Result

TWO = parse_program("x = T([4], f32)\na = aten.neg.default(x)\nb = aten.abs.default(x)\nreturn a, b")
ONE = parse_program("x = T([4], f32)\na = aten.sin.default(x)\nreturn a")
CODE = """
# Source Nodes: relu(x)
cpp_fused_{name}_0 = async_compile.cpp_pybinding('''
    #pragma omp for
    auto tmp{n} = at::vec::Vectorized<{dtype}>::loadu(in_ptr{n} + x{n}, 8);  // as(written)
    tmp{n}.store(out_ptr0);
''')
cpp_fused_{name}_0(arg0_1, buf{n})
"""


def result(verdict="match", **fields):
    return Result("", "inductor", "normal", verdict, **fields)


def test_the_kinds_of_kernel_leave_out_names_and_comments():
    kinds = kernel_kinds(CODE.format(name="add", n=1, dtype="float"))
    assert {"#pragma omp for", "at::vec::Vectorized<float>::loadu", "store"} <= kinds
    assert not {"relu", "as"} & kinds
    assert kinds == kernel_kinds(CODE.format(name="mul_sum", n=27, dtype="float"))
    assert kinds != kernel_kinds(CODE.format(name="add", n=1, dtype="uint8_t"))


def test_only_a_right_program_that_reaches_something_new_is_kept():
    steering = Steering()
    steering.note_results(ONE, [result("mismatch", fired=["broken"])])
    steering.note_results(TWO, [result(fired=["fold"])], {"tiled"})
    steering.note_results(ONE, [result(fired=["fold", "broken"])], {"tiled"})
    assert [(each.program, each.firsts) for each in steering.kept] == [(TWO, ["fold", "tiled"])]


def test_a_wrong_output_counts_against_its_own_calls_alone():
    steering = Steering()
    for _ in range(5):
        steering.note_tried(TWO)
        steering.note_results(TWO, [result("mismatch", subject={"role": "output", "position": 1})])
    appeal = steering.appeal()
    assert appeal["aten.abs.default"] < appeal["aten.neg.default"] / 3


def planned(wishes, steering):
    """The programs that run as they are, and how often each program is the parent of near misses."""
    plans = [Planner(wishes, steering).plan(n, 0) for n in range(100)]
    orders = [plan.order for plan in plans if not isinstance(plan, Program)]
    parents = Counter(case_id(order.parents[0]) for order in orders if order.source == "neighbour")
    return [sorted(call.op for call in plan.calls) for plan in plans if isinstance(plan, Program)], parents


def test_examples_run_together_until_their_pattern_has_fired_and_near_misses_go_on():
    wishes, steering = Wishes(0, [TWO], examples={"fold": [ONE, TWO], "other": [ONE]}), Steering()
    sines, others = ["aten.sin.default"] * 2, ["aten.abs.default", "aten.neg.default"]
    assert planned(wishes, steering)[0] == [sines, others]
    steering.reached["fold"] = 1
    examples, parents = planned(wishes, steering)
    assert examples == [sines[:1]]
    assert parents.total() > 10


def test_fired_aims_at_the_examples_of_a_pattern_and_at_programs_in_which_a_pass_fired():
    examples, steering = {"fold": [ONE], "other": [TWO]}, Steering()
    parents = planned(Wishes(0, [TWO], examples=examples, fired=["fo*"]), steering)[1]
    assert parents[case_id(ONE)] == parents.total() > 80
    steering.note_results(ONE, [result(fired=["tidy"])])
    steering.note_results(TWO, [result(fired=["own_pass"])])
    parents = planned(Wishes(0, [ONE], examples=examples, fired=["own_*"]), steering)[1]
    assert parents[case_id(TWO)] == parents.total() > 80


def test_a_corpus_is_read_back_whole(tmp_path):
    steering = Steering()
    steering.note_tried(TWO)
    steering.note_results(TWO, [result(fired=["fold"])], {"tiled"})
    steering.note_results(ONE, [result("crash")])
    write_corpus(steering, tmp_path)
    assert read_corpus(tmp_path) == read_corpus(tmp_path / "corpus.json") == steering


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "the format 2, and this difftest reads 1"),
        ({"tried": {"aten.neg.default": "many"}}, "the count of 'aten.neg.default'"),
        ({"kept": [{"program": "import os", "fired": [], "firsts": ["a"]}]}, "in the kept program 1"),
        ({"kept": [{}]}, "it lacks 'firsts'"),
    ],
)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, change, cause):
    write_corpus(Steering(), tmp_path)
    path = tmp_path / "corpus.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=f"corpus.json: .*{cause}"):
        read_corpus(tmp_path)
