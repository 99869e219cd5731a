import pytest

from difftest.sources import load, unknown_operators
from difftest.sources.known import RETIRED


@pytest.fixture(scope="module")
def bundled():
    traces = load([])
    assert traces.problems == []
    return traces.cases


def counts(cases):
    models = {model for case in cases for model in case.models}
    return sum(case.rows for case in cases), len(cases), len({case.op for case in cases}), len(models)


def test_recorded_rows(bundled):
    assert counts([case for case in bundled if not case.synthetic]) == (500, 403, 9, 91)
    assert load(["bundled"]).cases == bundled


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
