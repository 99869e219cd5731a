import importlib.resources

import pytest

from difftest.sources import load, unknown_operators
from difftest.sources.known import RETIRED


@pytest.fixture(scope="module")
def bundled():
    traces = load([])
    assert traces.problems == []
    return [case for case in traces.cases if "transformers" not in case.origin]


def test_captured_traces_are_small_and_have_what_the_dataset_lacks():
    cases = [case for case in load([]).cases if "transformers" in case.origin]
    chains = [case for case in cases if case.op is None]
    assert (len(cases), len(chains)) == (720, 240)
    assert all(2 <= len(case.program.calls) <= 6 and case.models for case in chains)
    assert {"llama", "mixtral", "vit", "convnext", "whisper", "t5"} <= {name for case in cases for name in case.models}
    ops = {call.op for case in cases for call in case.program.calls}
    assert unknown_operators(ops) == set()
    assert any("attention" in op for op in ops)
    assert any(spec.dtype == "bf16" for case in chains for _, spec in case.program.inputs)
    files = importlib.resources.files("difftest_traces").iterdir()
    assert sum(len(file.read_bytes()) for file in files if file.is_file()) < 2_000_000


def counts(cases):
    models = {model for case in cases for model in case.models}
    return sum(case.rows for case in cases), len(cases), len({case.op for case in cases}), len(models)


def test_recorded_rows(bundled):
    assert counts([case for case in bundled if not case.synthetic]) == (500, 403, 9, 91)
    assert load(["bundled"]).cases == load([]).cases


def test_synthetic_rows_are_small_and_cover_every_operator(bundled):
    synthetic = [case for case in bundled if case.synthetic]
    ops = {case.op for case in synthetic}
    assert len(ops) == 180
    assert unknown_operators(ops) == set()
    assert max(sum(spec.numel for _, spec in case.program.inputs) for case in synthetic) < 50_000


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_synthetic_rows_have_valid_shapes(bundled):
    import torch

    from difftest.aten.interpret import execute
    from difftest.aten.schema import TORCH_DTYPES

    without_meta_kernel = {"aten.nonzero.default", "aten._cudnn_rnn_backward.default", *RETIRED}
    for case in bundled:
        if case.synthetic and case.op not in without_meta_kernel:
            inputs = [
                torch.empty_strided(spec.shape, spec.strides, dtype=TORCH_DTYPES[spec.dtype], device="meta")
                for _, spec in case.program.inputs
            ]
            assert execute(case.program, inputs, "meta")["r"] is not None, case.origin


def test_the_viewer_pages_are_the_recorded_rows(bundled, shared):
    pages = load([str(shared / "viewer-pages")])
    assert pages.problems == []
    assert {case.id: case.models for case in pages.cases} == {c.id: c.models for c in bundled if not c.synthetic}


def test_the_whole_dataset(bundled, shared):
    corpus = load([str(shared / "corpus")])
    assert corpus.problems == []
    assert counts(corpus.cases) == (23_513, 18_208, 180, 155)
    assert {case.op for case in corpus.cases} == {case.op for case in bundled}
    models = {case.id: case.models.keys() for case in corpus.cases}
    for case in bundled:
        assert case.id not in models if case.synthetic else case.models.keys() <= models[case.id]
