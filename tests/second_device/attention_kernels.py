"""CUDA's attention kernels for the second device: block by block, in base 2, with weights rounded for each matmul."""

import functools
import math

import torch
from torch.utils._pytree import tree_map_only

from difftest.aten import bind, resolve
from difftest.aten.attention import ON_CUDA

KERNELS = ("flash", "efficient", "cudnn")
_BLOCK = 16


def attention_program(kernel, dtype, backward=True, queries=24):
    """A call with what is special to the kernel and, if wanted, its backward. It is causal, and not square."""
    op = f"aten._scaled_dot_product_{kernel}_attention"
    heads, size = (4, 8) if kernel == "efficient" else (2, 16)
    shapes = {"q": [2, 4, queries, 16], "k": [2, heads, 32, 16], "v": [2, heads, 32, size]}
    shapes |= {} if kernel == "flash" else {"m": [2, 4, queries, 32]}
    shapes |= {"g": [2, 4, queries, size]} if backward else {}
    results, options, saved = {
        "flash": ("a, b, c, d, s, t, e", "0.0, True", f"o, l, a, b, {queries}, 32, 0.0, True, s, t"),
        "efficient": ("s, t", "m, True, 0.0, True", "m, o, l, s, t, 0.0, [True, True, True, True], True"),
        "cudnn": ("a, b, c, d, s, t, e", "m, True, 0.0, True", f"o, l, s, t, m, a, b, {queries}, 32, 0.0, True"),
    }[kernel]
    lines = [f"{name} = T({shape}, {dtype})" for name, shape in shapes.items()]
    lines.append(f"o, l, {results} = {op}.default(q, k, v, {options})")
    lines += [f"r = {op}_backward.default(g, q, k, v, {saved})", "return o, l, r"] if backward else ["return o"]
    return "\n".join(lines)


def _require_efficient_layout(a):
    """What that kernel checks, or takes for granted."""
    query, key, bias = a["query"], a["key"], a["attn_bias"]
    assert query.shape[1] == key.shape[1] and query.dtype != torch.float64
    assert bias is None or (bias.shape, bias.dtype) == ((*query.shape[:3], key.shape[2]), query.dtype)
    for tensor in (t for t in (query, key, a["value"], bias) if t is not None):
        assert tensor.stride(-1) == 1
        assert not any(step * tensor.itemsize % 16 for step in (tensor.storage_offset(), *tensor.stride()[:-1]))
    if "out" in a:
        assert a["out"].transpose(1, 2).is_contiguous() and a["logsumexp"].is_contiguous()
        assert a["logsumexp"].shape[2] == math.ceil(query.shape[2] / 32) * 32


def _scores(a, kernel):
    """In base 2, with the keys and values of each query head."""
    query, group = a["query"].float(), a["query"].shape[1] // a["key"].shape[1]
    key, value = (a[name].float().repeat_interleave(group, 1) for name in ("key", "value"))
    scale = query.shape[-1] ** -0.5 if a["scale"] is None else a["scale"]
    scores = query @ key.mT * scale + (0 if a.get("attn_bias") is None else a["attn_bias"].float())
    if a["is_causal"]:
        diagonal = key.shape[2] - query.shape[2] if kernel == "flash" else 0
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -math.inf)
    return scores * math.log2(math.e), key, value, scale


def _forward(a, kernel):
    scores, _, value, _ = _scores(a, kernel)
    peak, total, output = torch.full_like(scores[..., :1], -math.inf), 0.0, 0.0
    for block, values in zip(scores.split(_BLOCK, -1), value.split(_BLOCK, -2), strict=True):
        before, peak = peak, torch.maximum(peak, block.amax(-1, keepdim=True))
        shift = peak.masked_fill(peak == -math.inf, 0.0)
        powers, decay = (block - shift).exp2(), (before - shift).exp2()
        total = total * decay + powers.sum(-1, keepdim=True)
        output = output * decay + powers.to(a["query"].dtype).float() @ values
    empty = total == 0
    logsumexp = (shift * math.log(2) + total.log()).masked_fill(empty, 0.0 if kernel == "efficient" else math.inf)
    return output / total.masked_fill(empty, 1.0), logsumexp if kernel == "cudnn" else logsumexp[..., 0]


def _backward(a, kernel):
    scores, key, value, scale = _scores(a, kernel)
    grad, dtype = a.get("grad_out", a.get("grad_out_")).float(), a["query"].dtype
    weights = (scores - a["logsumexp"].flatten(2)[..., : grad.shape[2], None] * math.log2(math.e)).exp2()
    slopes = (weights * (grad @ value.mT - (grad * a["out"].float()).sum(-1, keepdim=True))).to(dtype).float()
    per_head = slopes.mT @ a["query"].float() * scale, weights.to(dtype).float().mT @ grad
    return slopes @ key * scale, *(t.unflatten(1, (a["key"].shape[1], -1)).sum(2) for t in per_head), slopes


def _kernel(op, *args, **kwargs):
    a, kernel = bind(op, args, kwargs), str(op).split("_")[4]
    if a["query"].dtype == torch.float64:
        raise RuntimeError(f"{op} takes no f64")
    if kernel == "efficient":
        _require_efficient_layout(a)

    def empty_on(device):
        return lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

    results = tree_map_only(
        torch.Tensor, empty_on(a["query"].device), op(**tree_map_only(torch.Tensor, empty_on("meta"), a))
    )
    for result, value in zip(results, (_backward if "out" in a else _forward)(a, kernel), strict=False):
        if result is not None and result.numel():
            result.fill_(math.inf)[:, :, : value.shape[2]] = value
    return results


@functools.cache
def register():
    library = torch.library.Library("aten", "IMPL")
    for op in map(resolve, ON_CUDA):
        library.impl(op, functools.partial(_kernel, op), "PrivateUse1")
    return library
