"""Models that torch 2.13 compiles wrongly, and some that only look wrong. Each file names its public report."""

import re

import pytest
import torch
from model_lab import FILES, check_model

from difftest.backend import Target
from difftest_backends.aoti import Aoti
from difftest_backends.inductor import Inductor

STAGES = {
    "aoti-buffer-reassigned": "graph-pass",
    "atan2-amin-grad": "codegen",
    "attention-softmax-other-axis": "graph-pass",
    "autocast-island-backward": "aot-autograd",
    "buffer-update-before-backward": "aot-autograd",
    "closure-counter-lost": "dynamo",
    "eval-dropout-write-lost": "aot-autograd",
    "float-eps-goes-stale": "aot-autograd",
    "frozen-conv-add-alpha": "graph-pass",
    "func-grad-drops-custom-backward": "dynamo",
    "method-descriptor-unguarded": "dynamo",
    "multilabel-margin-padding-grad": "aot-autograd",
    "overlap-on-second-call": "aot-autograd",
    "round-size-to-tens": "dynamo",
    "scatter-result-aliases-input": "graph-pass",
}
LATER = {"aoti-buffer-reassigned": 2, "float-eps-goes-stale": 3, "method-descriptor-unguarded": 2}
LATER |= {"overlap-on-second-call": 2, "round-size-to-tens": 2}


def checked(path):
    label, _, mode = (part.strip() for part in re.search("# needs:(.*)", path.read_text())[1].split(";"))
    name, *variants = label.split("+")
    return check_model((Aoti if name == "aoti" else Inductor)(Target(variants=frozenset(variants))), path, mode)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="these are the bugs of torch 2.13")
@pytest.mark.parametrize("path", sorted((FILES / "wrong").glob("*.py")), ids=lambda path: path.stem)
def test_a_miscompile_is_a_mismatch_in_its_stage_and_call(path):
    outcome = checked(path)
    assert outcome.verdict == "mismatch", outcome.reason
    assert (outcome.where["stage"], outcome.where["call"]) == (STAGES[path.stem], LATER.get(path.stem, 1))
    assert outcome.where["tensor"]


@pytest.mark.parametrize("path", sorted((FILES / "benign").glob("*.py")), ids=lambda path: path.stem)
def test_what_only_looks_wrong_passes(path):
    outcome = checked(path)
    assert outcome.verdict == "match", outcome.reason
