"""Attention off the CPU: emulated CUDA kernels pass, wrong answers do not, and a capture replays on either device."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import second_device
from difftest.aten import execute
from difftest.aten.attention import ON_CPU, ON_CUDA
from difftest.capture import capture
from difftest.inputs import copies, draw, prepare
from difftest.models.exact import exact
from difftest.models.recording import record
from difftest.oracle.reference import reference
from difftest.program import parse_program
from difftest.sources import load
from second_device import DEVICE, attention_kernels
from second_device.attention_kernels import KERNELS, attention_program
from second_device.workers import outcomes

FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"


def _verdicts(program, *options):
    return [(right.verdict, wrong and wrong.verdict) for right, wrong in outcomes(program, *options)]


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("flash", "f16"), ("efficient", "f32"), ("efficient", "bf16"), ("cudnn", "bf16")]
)
def test_the_kernel_is_right_and_a_wrong_answer_is_not(kernel, dtype):
    program = parse_program(attention_program(kernel, dtype))
    ordinary, *special = second_device.run(_verdicts, program, [("normal", 0), ("special", 2), ("special", -3)])
    assert ordinary == ("match", "mismatch")
    assert {right for right, _ in special} <= {"match", "inconclusive"}


@pytest.mark.parametrize("kernel", KERNELS)
def test_training(kernel):
    program = replace(parse_program(attention_program(kernel, "f16", backward=False)), mode="train")
    assert second_device.run(_verdicts, program) == [("match", "mismatch")]


def test_flash_attention_hides_its_first_queries_whole_if_they_outnumber_the_keys():
    program = parse_program(attention_program("flash", "f16", queries=36))
    assert second_device.run(_verdicts, program) == [("match", "mismatch")]


def test_a_deep_stack_is_measured():
    op = "aten._scaled_dot_product_efficient_attention"
    calls = [f"x{n + 1}, l{n}, s{n}, t{n} = {op}(x{n}, k, x{n}, None, False)" for n in range(12)]
    program = parse_program("\n".join(["x0 = T([1, 2, 8, 8], f16)", "k = T([1, 2, 8, 8], f16)", *calls, "return x12"]))
    assert reference(program, draw(program)).is_measured
    assert second_device.run(_verdicts, program) == [("match", "mismatch")]


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_call_from_the_cpu_with_grouped_heads_and_a_mask(mode):
    operands = "T([2, 4, 9, 8], bf16), T([2, 2, 7, 8], bf16), T([2, 2, 7, 8], bf16)"
    program = parse_program(f"o, l = {FLASH}({operands}, attn_mask=T([2, 1, 1, 7], f32))\nreturn o")
    assert second_device.run(_verdicts, replace(program, mode=mode)) == [("match", "mismatch")]


def test_a_backward_from_the_cpu_is_measured_although_its_logsumexp_is_padded():
    query, keys = "T([1, 4, 24, 64], bf16)", "T([1, 2, 24, 64], bf16)"
    program = parse_program(
        f"g = aten.matmul(T([1, 4, 24, 256], bf16), T([256, 64], bf16))\n"
        f"r = {FLASH}_backward(g, {query}, {keys}, {keys}, {query}, T([1, 4, 24], f32), 0.0, True)\nreturn r"
    )
    assert second_device.run(_verdicts, program, [("normal", 0)], None) == [("match", "mismatch")]


def _on_both(program):
    attention_kernels.register()
    inputs, found = draw(program), []
    for device in ("cpu", DEVICE):
        prepared = prepare(program, device, budget=None).program
        names = execute(prepared, copies(inputs, device), device)
        found.append([names[name].cpu() for name in prepared.outputs])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_chain_from_the_cpu_keeps_its_meaning():
    second_device.run(
        _on_both,
        parse_program(
            "q = T([2, 4, 5, 8], f32)\nk = T([2, 2, 7, 8], f32, stride=(126, 63, 9, 1))\nx = T([5, 7], f32)\n"
            f"m = aten.neg.default(x)\no, l = {FLASH}(q, k, k, 0.0, True, attn_mask=m, scale=0.3)\n"
            f"dq, dk, dv = {FLASH}_backward(q, q, k, k, o, l, 0.0, True, attn_mask=m, scale=0.3)\n"
            "flat = aten.view.default(o, [-1])\nrows = aten.neg.default(l)\nboth = aten.add.Tensor(dk, dv)\n"
            "return flat, rows, dq, both"
        ),
    )


def _step(query):
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, query, query, 0.0, True)[0]
    return [output, *torch.autograd.grad(output, query, output.detach())]


def _query():
    attention_kernels.register()
    return torch.randn(1, 2, 24, 16).half().to(DEVICE).requires_grad_()


def _captured():
    query = _query()
    with tempfile.TemporaryDirectory() as folder:
        with capture(Path(folder, "step")):
            _step(query)
        return [case.program for case in load(list(map(str, Path(folder).rglob("*.csv")))).cases if case.op in ON_CUDA]


def test_flash_attention_is_captured_and_replays_on_either_device():
    programs = second_device.run(_captured)
    assert len(programs) == 2
    for program in programs:
        assert second_device.run(_verdicts, program) == [("match", "mismatch")]
        assert prepare(program, "cpu").program.calls[0].op in ON_CPU


def _recorded():
    recording = record(_step, [_query()])
    assert not recording.flaw
    for got, wanted in zip(recording.outputs, exact(recording), strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted.cpu(), rtol=0, atol=0.02)


def test_a_model_with_flash_attention_runs_in_f64():
    second_device.run(_recorded)
