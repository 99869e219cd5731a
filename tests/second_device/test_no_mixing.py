"""From drawing a case to explaining a wrong answer, the workers keep to the device that they were given."""

import re
from collections import Counter
from dataclasses import replace

import second_device
from difftest.sources import load
from second_device.workers import outcomes


def _verdicts(programs, sources):
    found = [pair for program in programs for pair in outcomes(program, sources, budget=2**9)]
    return Counter(right.verdict for right, _ in found), Counter(wrong.verdict for _, wrong in found if wrong)


def _one_for_each_operator():
    """But for those that have no kernel on this device, and one whose f16 kernel for the CPU can crash."""
    rows = {case.op: case.program for case in load(["bundled"]).cases if case.synthetic}
    return [row for op, row in sorted(rows.items()) if not re.search("sparse|cudnn|grid_sampler", op)]


def test_single_calls():
    programs = _one_for_each_operator()
    eager, wrong = second_device.run(_verdicts, programs, [("special", 0)])
    assert eager.keys() <= {"match", "imprecise", "inconclusive", "skipped"}
    assert wrong["mismatch"] > len(programs) / 2


def test_training():
    programs = [replace(program, mode="train") for program in _one_for_each_operator()[::8]]
    eager, wrong = second_device.run(_verdicts, programs, [("normal", 0)])
    assert eager.keys() <= {"match", "imprecise", "inconclusive", "skipped"}
    assert wrong["mismatch"] > len(programs) / 3
