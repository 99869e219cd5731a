"""Losses, as `torch.nn.functional` calls them. The input rules draw their targets."""

from typing import Any

from difftest.fuzz.builder import Builder, Value
from difftest.fuzz.ops.catalogue import makes, takes


def _reduction(b: Builder) -> dict[str, int]:
    return {"reduction": b.random.randrange(3)}


@makes("loss", "mse_loss l1_loss soft_margin_loss binary_cross_entropy_with_logits kl_div")
@makes("loss", "smooth_l1_loss", setting="beta")
@makes("loss", "huber_loss", setting="delta")
def _against_a_target(b: Builder, op: str, setting: str = "") -> list[Value]:
    x, random = b.subject("f", least=1), b.random
    keywords: dict[str, Any] = {setting: random.pick(1.0, 0.5, 0.1, 2.5)} if setting else {}
    if takes(op, "pos_weight"):
        keywords = {name: b.beside(x.shape[-1:], x.dtype) for name in ("weight", "pos_weight") if random.chance(0.4)}
    return b.call(op, x, b.beside(x.shape, x.dtype), **keywords, **_reduction(b))


@makes("loss", "cross_entropy_loss nll_loss_nd", 1.5)
def _of_classes(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f", (2, 2, 3, 4), least=1), b.random
    target = b.index([x.shape[0], *x.shape[2:]])
    weight = b.new(x.shape[1:2], x.dtype, reserved=True, plain=1) if random.flag() else None
    smoothing = {"label_smoothing": random.pick(0.0, 0.1)} if takes(op, "label_smoothing") else {}
    return b.call(op, x, target, weight, ignore_index=random.pick(-100, 0), **smoothing, **_reduction(b))


@makes("loss", "multi_margin_loss multilabel_margin_loss")
def _of_margins(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f", [2], least=1), b.random
    if not takes(op, "margin"):
        return b.call(op, x, b.index(x.shape, distinct=True), **_reduction(b))
    return b.call(op, x, b.index(x.shape[:1]), random.pick(1, 2), random.pick(1.0, 0.5, 0), **_reduction(b))


@makes("loss", "margin_ranking_loss")
def _of_pairs(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", least=1)
    others = [b.beside(x.shape, x.dtype) for _ in range(2)]
    return b.call(op, x, *others, b.random.pick(0.0, 0.5, -1.0), **_reduction(b))
