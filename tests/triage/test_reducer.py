from types import SimpleNamespace

from difftest.inputs import draw
from difftest.program import parse_program
from difftest.results.outcomes import Outcome
from difftest.triage.reducer import Reducer
from difftest.triage.specimen import Specimen


def batch_norm(channels, statistics):
    return parse_program(
        f"x = T([4, {channels}], f32)\nmean = T([{statistics}], f32)\nvar = T([{statistics}], f32)\n"
        "r, a, b = aten._native_batch_norm_legit.default(x, None, None, mean, var, False, 0.1, 1e-05)\nreturn r"
    )


def test_shapes_that_eager_would_not_check_are_not_proposed():
    start = Specimen.of(batch_norm(8, 8), draw(batch_norm(8, 8)))
    reducer = Reducer(SimpleNamespace(device="cpu"), start, Outcome("crash", "it died"), "ordinary", 0)
    assert reducer.runnable(batch_norm(2, 2)) is not None
    assert reducer.runnable(batch_norm(2, 1)) is None
