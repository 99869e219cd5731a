"""A deadline, with a backend that sleeps."""

import time

from difftest.program import parse_program
from difftest.registry import choose_backends
from difftest.runner import threads
from difftest.runner.pool import Pool
from difftest.settings import Settings

CASES = [(op, parse_program(f"x = T([8], f32)\nr = aten.{op}.default(x)\nreturn r")) for op in ("sin", "neg", "cos")]


def test_a_case_that_outlasts_the_budget_gets_no_verdict(monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_MARKER", str(tmp_path / "asleep"))
    monkeypatch.setattr(threads, "_GRACE", 2.0)
    specs, results = choose_backends("compile:planted:hang_once", (), ()), []
    with Pool(specs, Settings(device="cpu", timing=False, values=("normal",))) as pool:
        pool.start()
        pool.run(CASES[:1], lambda found, code: results.extend(found))
        pool.run(CASES[1:], lambda found, code: results.extend(found), deadline=time.monotonic() + 2)
        assert (tmp_path / "asleep").exists() and pool.nursery.closed
    assert [(result.case, result.verdict) for result in results] == [("sin", "match")] * 2
