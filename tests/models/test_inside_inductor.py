"""The second and third checks: a fault in one block is found, and placed, where the results alone hide it."""

import pytest
import torch
from model_lab import BLOCKS, blocks_with, check_draws, check_model, model_file
from torch._inductor import config, decomposition, lowering
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch._inductor.virtualized import V

from difftest.backend import Target
from difftest_backends.inductor import Inductor

aten = torch.ops.aten
ACTIVATION = "hidden = self.act(self.up(self.norm(x)))"


@pytest.fixture(scope="module")
def inductor():
    return Inductor(Target())


def is_in(node, block):
    return f"blocks.{block}" in str(node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack"))


def scale_lowering(monkeypatch, op, applies):
    right = lowering.lowerings[op]

    def wrong(x):
        return lowering.lowerings[aten.mul.Tensor](right(x), 0.9) if applies(V.graph.current_node) else right(x)

    monkeypatch.setitem(lowering.lowerings, op, wrong)


def scaling_pass(op, block):
    def scale(graph):
        for node in [node for node in graph.find_nodes(op="call_function", target=op) if is_in(node, block)]:
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, 0.9))
            scaled.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return scale


def test_a_right_model_passes_with_every_kernel_judged_on_every_draw(inductor):
    outcomes = check_draws(inductor, BLOCKS, "train", [("normal", 0), ("special", 0), ("special", 1)])
    assert [outcome.verdict for outcome in outcomes] == ["match"] * 3
    first = outcomes[0]
    assert first.kernels_judged > 40 and first.kernels_unjudged == 0 and (first.graphs, first.graph_breaks) == (1, 0)
    layers = {(layer["module"], layer["backward"]): layer for layer in first.layers}
    assert 0 < layers["blocks.5.act", False]["error"] < 1 and ("blocks.0.act", True) in layers


@pytest.mark.parametrize(
    ("op", "mode"), [(aten.erf.default, "eval"), (aten.exp.default, "train")], ids=["forward", "backward"]
)
def test_a_wrong_lowering_is_placed_in_its_module_line_and_kernel(inductor, monkeypatch, op, mode):
    scale_lowering(monkeypatch, op, lambda node: is_in(node, 3))
    outcome = check_model(inductor, BLOCKS, mode)
    where = outcome.where
    assert (outcome.verdict, where["module"], where["stage"]) == ("mismatch", "blocks.3.act", "lowering")
    assert where["source"] == f"{BLOCKS}:16" and outcome.source_text == ACTIVATION
    assert where["kernel"].startswith("cpp_fused") and where["kernel"] in outcome.code and "0.9" in outcome.code
    assert outcome.blame.detail == f"the lowering of {op}"
    assert [layer["module"] for layer in outcome.layers if layer["verdict"] == "mismatch"] == ["blocks.3.act"]


@pytest.mark.parametrize(
    ("op", "mode"), [(aten.erf.default, "eval"), (aten.exp.default, "train")], ids=["forward", "backward"]
)
def test_a_wrong_pass_is_placed_although_every_kernel_follows_its_graph(inductor, op, mode):
    with config.patch(post_grad_custom_post_pass=scaling_pass(op, 2)):
        outcome = check_model(inductor, BLOCKS, mode)
    where = outcome.where
    assert (outcome.verdict, where["module"], where["stage"]) == ("mismatch", "blocks.2.act", "graph-pass")
    assert where["kernel"] is None and outcome.source_text == ACTIVATION


def test_a_wrong_product_does_not_pass_for_low_precision_in_the_kernel_that_adds_it(inductor, monkeypatch):
    right = lowering.lowerings[aten.addmm.default]

    def wrong(*args):
        is_there = "blocks.4.down" in str(V.graph.current_node.meta.get("nn_module_stack"))
        return lowering.lowerings[aten.mul.Tensor](right(*args), 0.9) if is_there else right(*args)

    monkeypatch.setitem(lowering.lowerings, aten.addmm.default, wrong)
    outcome = check_model(inductor, BLOCKS)
    assert (outcome.verdict, outcome.where["module"], outcome.where["stage"]) == (
        "mismatch",
        "blocks.4.down",
        "lowering",
    )


def test_a_wrong_decomposition_is_told_from_a_pass(inductor, monkeypatch):
    right = decomposition.select_decomp_table()[aten.gelu.default]
    monkeypatch.setitem(decomposition.select_decomp_table(), aten.gelu.default, lambda x, **_: right(x) * 0.99)
    where = check_model(inductor, BLOCKS).where
    assert (where["module"], where["stage"]) == ("blocks.0.act", "decomposition")


def test_wrong_code_is_told_from_a_wrong_lowering(inductor, monkeypatch, tmp_path):
    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "sin", staticmethod(overrides.cos))
    outcome = check_model(inductor, model_file(tmp_path, "return (x * 2).sin() + 1"))
    assert (outcome.verdict, outcome.where["stage"], outcome.where["tensor"]) == ("mismatch", "codegen", "the output")


def test_one_graph_that_serves_every_block_is_named_for_the_block_that_runs(inductor, tmp_path):
    outcome = check_model(inductor, blocks_with(tmp_path, [0.0, True]), "train")
    assert outcome.verdict == "match" and outcome.graph_breaks > 0 and outcome.graphs < 6
    modules = {(layer["module"], layer["backward"]) for layer in outcome.layers}
    assert modules >= {(f"blocks.{n}.act", backward) for n in range(6) for backward in (False, True)}


def test_dropout_passes_and_hides_no_fault(inductor, monkeypatch, tmp_path):
    path = blocks_with(tmp_path, [0.2])
    right = check_model(inductor, path, "train")
    assert (right.verdict, right.kernels_unjudged) == ("match", 0)
    with config.patch(post_grad_custom_post_pass=scaling_pass(aten.exp.default, 4)):
        assert check_model(inductor, path, "train").where["module"] == "blocks.4.act"


def test_a_dropout_mask_at_another_rate_is_a_mismatch(inductor, monkeypatch, tmp_path):
    right = lowering.lowerings[aten.gt.Scalar]
    monkeypatch.setitem(lowering.lowerings, aten.gt.Scalar, lambda x, rate: right(x, rate + 0.3))
    path = model_file(
        tmp_path, "return self.drop(x)", "[torch.randn(64, 64).requires_grad_()]", "self.drop = nn.Dropout()"
    )
    outcome = check_model(inductor, path, "train")
    assert (outcome.verdict, outcome.where["module"]) == ("mismatch", "drop")


def test_a_fault_of_dynamo_shows_under_dropout(inductor, tmp_path):
    forward = "return self.drop(x) * (3 if torch.compiler.is_compiling() else 2)"
    path = model_file(tmp_path, forward, "[torch.randn(8, 8).requires_grad_()]", "self.drop = nn.Dropout()")
    outcome = check_model(inductor, path, "train")
    assert (outcome.verdict, outcome.where["stage"]) == ("mismatch", "dynamo")


def test_autocast_buffers_writes_and_later_sizes_pass(inductor, tmp_path):
    forward = """
        with torch.autocast("cpu", torch.bfloat16):
            y = self.norm(self.conv(x)).relu()
        rest[0][1:] += y.float().mean((0, 2, 3))[1:].detach()
        return {"y": nn.functional.max_pool2d(y, 2), "rows": x.shape[0], "none": None}
    """
    calls = "def get_calls():\n    return [[torch.randn(n, 3, 8, 8), torch.zeros(4)] for n in (2, 3, 5)]"
    path = model_file(
        tmp_path, forward, init="self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)", more=calls
    )
    outcome = check_model(inductor, path, "train")
    assert (outcome.verdict, outcome.calls, outcome.graphs) == ("match", 3, 2), outcome.reason
    assert outcome.kernels_unjudged == 0


def test_a_model_with_no_graph_is_not_a_pass(inductor, tmp_path):
    assert check_model(inductor, model_file(tmp_path, "return x")).verdict == "unsupported"


def test_arithmetic_in_python_or_numpy_is_no_false_alarm_and_hides_no_gross_fault(inductor, monkeypatch, tmp_path):
    forward = """
        centred = x - x.mean()
        return (centred * centred.sum().item()).sum(1).abs() + 1, x.sin().numpy().sum(0)
    """
    path = model_file(tmp_path, forward, "[torch.randn(16, 33)]")
    assert check_model(inductor, path).verdict == "match"
    scale_lowering(monkeypatch, aten.sin.default, lambda _: True)
    assert check_model(inductor, path).where["tensor"] == "output 1"
