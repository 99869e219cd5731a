"""Models that torch 2.13 compiles wrongly, and some that only look wrong. Each file names its public report."""

import re

import pytest
import torch
from model_lab import FILES, check_model

from difftest.backend import Target
from difftest.ci.bugs import bundled_bugs
from difftest_backends.aoti import Aoti
from difftest_backends.inductor import Inductor

MISCOMPILES = [bug for bug in bundled_bugs() if bug.is_model]
LATER = {"aoti-buffer-reassigned": 2, "float-eps-goes-stale": 3, "method-descriptor-unguarded": 2}
LATER |= {"overlap-on-second-call": 2, "round-size-to-tens": 2}


def checked(path, label, mode):
    name, *variants = label.split("+")
    return check_model((Aoti if name == "aoti" else Inductor)(Target(variants=frozenset(variants))), path, mode)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="these are the bugs of torch 2.13")
@pytest.mark.parametrize("bug", MISCOMPILES, ids=lambda bug: bug.path.stem)
def test_a_miscompile_is_a_mismatch_in_its_stage_and_call(bug):
    outcome = checked(bug.path, bug.backends[0], bug.mode)
    assert bug.is_shown_by(outcome), outcome.reason
    assert (outcome.where["stage"], outcome.where["call"]) == (bug.stage, LATER.get(bug.path.stem, 1))
    assert outcome.where["tensor"]


@pytest.mark.parametrize("path", sorted((FILES / "benign").glob("*.py")), ids=lambda path: path.stem)
def test_what_only_looks_wrong_passes(path):
    label, _, mode = (part.strip() for part in re.search("# needs:(.*)", path.read_text())[1].split(";"))
    outcome = checked(path, label, mode)
    assert outcome.verdict == "match", outcome.reason
