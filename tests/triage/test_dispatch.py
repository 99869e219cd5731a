"""Which failures triage takes up, and which it gives to a finding with no experiment."""

import json

import pytest
from stored_runs import case, result, store

from difftest.backend.failures import outcome_of
from difftest.results import CaseRecord
from difftest.results.blame import Blame, torchs_decomposition
from difftest.results.symptoms import essence
from difftest.triage.causes import Signature, cause_id
from difftest.triage.dispatch import Triage
from difftest.triage.findings import Finding, folder_of, read_findings
from difftest.triage.grouping import failures, is_of_its_family, unreduced


def test_a_finding_is_not_made_again_once_a_known_issue_labels_its_case(tmp_path):
    run = store(tmp_path, [result(name, "mismatch", known="neg") for name in "ab"])
    first, other = failures(run.cases, run.results)
    finding = Finding("neg", "inductor", "mismatch", "", "", Blame(), ["a"], signatures=[unreduced(first)])
    assert Triage(tmp_path, [finding], [first, other]).pending == [other]


LOWERING = Blame("lowering", "the lowering of neg", culprit="the lowering of neg")
CHAIN = "x = T([8], f32)\ny = aten.neg.default(x)\nr = aten.sin.default(y)\nreturn r\n"


def wrong(name, backend="inductor", value="1", **fields):
    return result(name, "mismatch", backend, worst={"tensor": "output 0", "index": [0], "value": value}, **fields)


def after_the_first(folder, results, blame=LOWERING):
    """The cases and backends that are left once the first failure has become a finding."""
    cases = {name: case(name) for name in "abc"} | {"chain": CaseRecord("chain", CHAIN, [])}
    first, *rest = failures(cases, results)
    finding = Finding("first", first.result.backend, first.result.verdict, "", "", blame, cause="one")
    finding.signatures, finding.ops = [unreduced(first)], ["aten.neg.default"]
    folder_of(folder, finding).mkdir(parents=True)
    (folder_of(folder, finding) / "repro.py").write_text("a script")
    work = Triage(folder, [])
    work.ledger.enter(finding, first)
    work.add(rest)
    return [failure.key[:2] for failure in work.pending]


def test_variants_of_a_compiler_share_a_cause_but_a_longer_program_needs_an_experiment(tmp_path):
    results = [wrong("a"), wrong("a", "inductor+dynamic"), wrong("b", "inductor+dynamic", "2")]
    results += [wrong("chain"), wrong("a", "xla")]
    assert after_the_first(tmp_path, results) == [("a", "xla"), ("chain", "inductor")]
    first, like = read_findings(tmp_path)
    assert (like.backend, like.cases, like.cause, like.like) == ("inductor+dynamic", ["a", "b"], "one", first.id)
    assert (folder_of(tmp_path, like) / "repro.py").read_text() == "a script"


def test_a_decomposition_of_torchs_explains_the_same_wrong_value_from_another_compiler(tmp_path):
    blame = Blame("decomposition", culprit=torchs_decomposition("neg"))
    results = [wrong("a"), wrong("a", "xla"), wrong("a", "onnxruntime", "2")]
    assert after_the_first(tmp_path, results, blame) == [("a", "onnxruntime")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (wrong("a", "inductor+dynamic"), wrong("b")),
        (wrong("a"), wrong("b", "inductor+gpu-sim", simulated=True)),
    ],
)
def test_a_finding_does_not_explain_a_variant_that_may_not_run_its_code(tmp_path, first, second):
    assert after_the_first(tmp_path, [first, second], Blame("codegen")) == [(second.case, second.backend)]


def test_an_error_is_explained_by_its_line_and_words_in_any_program(tmp_path):
    def error(name, origin, dtype):
        return result(name, "error", origin=origin, message=f"TypeError: cannot promote {dtype} at 3")

    results = [error("a", "ir:1", "torch.int8"), error("chain", "ir:1", "torch.bfloat16"), error("b", "ir:2", "bool")]
    assert after_the_first(tmp_path, results) == [("b", "inductor")]


def test_wrong_values_are_taken_first_and_strides_last(tmp_path):
    results = [wrong("a", kind="strides"), wrong("a", kind="sign of zero"), result("b", "error"), result("b", "crash")]
    found = failures({name: case(name) for name in "abc"}, [*results, wrong("c")])
    taken = [failure.symptom.severity.words for failure in Triage(tmp_path, [], found).pending]
    assert taken == ["wrong values", "crash", "error", "sign of zero", "strides"]


def id_of(blame, op="sin", traits=(), backend="inductor", sort="values"):
    return cause_id(backend, "mismatch", blame, Signature(sort, "none", [op], [op], list(traits), 0))


def test_the_same_guilty_code_is_one_cause_and_a_broad_switch_is_not():
    assert id_of(LOWERING) == id_of(LOWERING, "cos", ["training", "cos.alpha"], "inductor+dynamic")
    assert id_of(LOWERING) != id_of(LOWERING, traits=["a NaN"]) != id_of(LOWERING, traits=["16-bit floats"])
    vectors = Blame("codegen", cure="vectorisation off")
    assert id_of(vectors) != id_of(vectors, "cos")
    own, exported = (Blame(stage, culprit=torchs_decomposition("neg")) for stage in ("decomposition", "exporter"))
    assert id_of(own) == id_of(exported, backend="onnxruntime")
    other = Blame("decomposition", culprit=torchs_decomposition("abs"))
    assert id_of(own) != id_of(other)
    assert id_of(own, sort="strides") == id_of(other, "abs", sort="strides") != id_of(LOWERING, sort="strides")


def of_pattern(name):
    return Blame("graph-pass", culprit=f"the pattern {name} in joint_graph_passes")


def test_numbered_patterns_share_a_cause_only_for_strides_and_special_values():
    one, half, other = (of_pattern(f"fuse_{rest}") for rest in ("1_inference", "1_half_training", "23_inference"))
    assert id_of(one) == id_of(half) != id_of(other)
    assert id_of(one, sort="strides") == id_of(other, sort="strides")
    assert id_of(one, traits=["a NaN"]) == id_of(other, traits=["an infinity"]) != id_of(one)
    assert id_of(one, traits=["a NaN"]) != id_of(of_pattern("fold_1"), traits=["a NaN"])


@pytest.mark.parametrize(
    ("fields", "is_explained"),
    [({}, True), ({"fired": ["fold_2"]}, False), ({"draw": None}, False), ({"kind": "spurious NaN"}, False)],
)
def test_a_pattern_explains_what_another_of_its_family_does_to_special_values(fields, is_explained):
    spread = {"wrong": 1, "total": 8, "tail": False}
    alike = {"fired": ["fuse_7_half"], "draw": "infinities", "kind": "NaN lost", "spread": spread}
    (failure,) = failures({"chain": CaseRecord("chain", CHAIN, [])}, [wrong("chain", **alike | fields)])
    signature = Signature("values", "NaN lost", ["neg", "sin", "view"], [], ["a NaN"], 0)
    assert is_of_its_family(of_pattern("fuse_1"), signature, failure) == is_explained


def test_a_compilers_complaint_is_the_same_for_other_types_and_differs_for_another_function():
    complaint = "CppCompileError: error: no matching function for call to '{}(at::vec::VecMask<{}, 1>&, {})'"
    first, second = complaint.format("blend", "float", "int8_t"), complaint.format("blend", "c10::Half", "double")
    assert essence(first) == essence(second) != essence(first.replace("blend", "store"))


def test_an_errors_origin_is_the_line_that_raised_unless_that_was_generated():
    def origin(attempt):
        with pytest.raises((ValueError, ZeroDivisionError)) as raised:
            attempt()
        return outcome_of(raised.value, "compiling").origin

    assert origin(lambda: json.loads("[")).startswith("json.decoder:")
    assert origin(lambda: eval("1 / 0")) is None
