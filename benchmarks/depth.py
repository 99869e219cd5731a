"""Plants logic faults in one block of deep networks, and checks right backends on the same networks.

    python benchmarks/depth.py LOG [--backends eager,f64,inductor,xla] [--dtypes f32,bf16,f16] [--seed N]

Each result is a line of LOG, and a second run skips those that are there. docs/depth.md has the figures.
"""

import argparse
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from difftest.aten import TORCH_DTYPES
from difftest.aten.autograd import with_backward
from difftest.backend import Target
from difftest.inputs.training import cotangents, with_gradients
from difftest.oracle.expected import Observation, Reference
from difftest.oracle.judge import judge, qualified
from difftest.oracle.reference import reference_of_call
from difftest.program import Program
from difftest.results import COMPARED, PASSED
from difftest.settings import Settings
from difftest.sources.notation import spec_of
from difftest.sources.tracing import program_of
from difftest.worker.compilation import Compilation
from difftest.worker.harness import BackendRaised, Harness
from difftest.worker.reference_draw import ReferenceCall
from difftest.worker.service import Service

WIDTH, TOKENS, CHANNELS, HEADS = 32, 12, 8, 2
Entry = dict[str, Any]


class _WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.change(gradient), None


def _without_tail(x: Tensor) -> Tensor:
    return functional.pad(x[..., :-1], (0, 1))


# Each changes the value at one of the places that a block names.
FAULTS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "activation scaled by 1.05": ("activation", lambda x: x * 1.05),
    "activation halved": ("activation", lambda x: x / 2),
    "activation clamped": ("activation", lambda x: x.clamp(max=1)),
    "last term dropped": ("activation", _without_tail),
    "activation shifted by one": ("activation", lambda x: x.roll(1, -1)),
    "norm off by 0.03": ("norm", lambda x: x + 0.03),
    "norm over another axis": ("norm", lambda x: (x - x.mean(-2, keepdim=True)) / (x.std(-2, keepdim=True) + 0.1)),
    "bias dropped": ("bias", lambda x: x * 0),
    "weight reversed": ("weight", lambda x: x.flip(-1)),
    "branch negated": ("branch", torch.neg),
    "residual dropped": ("residual", lambda x: x * 0),
    "first sample repeated": ("branch", lambda x: x[:1].expand_as(x)),
    "output zeroed": ("output", lambda x: x * 0),
    "output's tail zeroed": ("output", _without_tail),
    "scores not scaled": ("scores", lambda x: x * (WIDTH / HEADS) ** 0.5),
    "scores transposed": ("scores", lambda x: x.mT),
    "mask off by one": ("mask", lambda x: x.triu(2)),
    "gradient scaled by 1.1": ("activation", lambda x: _WrongGradient.apply(x, lambda g: g * 1.1)),
    "gradient leaks 3% sideways": ("output", lambda x: _WrongGradient.apply(x, lambda g: g + 0.03 * g.roll(1, -1))),
    "output leaks 1.5% sideways": ("output", lambda x: x + 0.015 * x.roll(1, -1)),
    "gradient's tail zeroed": ("branch", lambda x: _WrongGradient.apply(x, _without_tail)),
    "residual's gradient dropped": ("residual", lambda x: _WrongGradient.apply(x, torch.zeros_like)),
}
At = Callable[[str, Tensor], Tensor]


def _mlp(x: Tensor, weights: Sequence[Tensor], at: At) -> Tensor:
    weight, bias = weights
    hidden = at("activation", at("norm", functional.layer_norm(x, [WIDTH])).relu())
    return at("residual", x) + at("branch", functional.linear(hidden, at("weight", weight), at("bias", bias)))


def _conv(x: Tensor, weights: Sequence[Tensor], at: At) -> Tensor:
    weight, bias = weights
    hidden = at("activation", at("norm", functional.batch_norm(x, None, None, training=True)).relu())
    return at("residual", x) + at(
        "branch", functional.conv2d(hidden, at("weight", weight), at("bias", bias), padding=1)
    )


def _transformer(x: Tensor, weights: Sequence[Tensor], at: At) -> Tensor:
    mixing, up, down, bias = weights
    heads = functional.linear(at("norm", functional.layer_norm(x, [WIDTH])), mixing).view(2, TOKENS, 3, HEADS, -1)
    query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
    scores = at("scores", query @ key.mT * (WIDTH / HEADS) ** -0.5)
    later = at("mask", torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1))
    x = x + (scores.masked_fill(later, -torch.inf).softmax(-1) @ value).transpose(1, 2).reshape(x.shape)
    hidden = at("activation", functional.gelu(functional.linear(functional.layer_norm(x, [WIDTH]), up)))
    return at("residual", x) + at("branch", functional.linear(hidden, at("weight", down), at("bias", bias)))


# A block, the shape of its input, and those of its weights.
NETWORKS: dict[str, tuple[Callable[..., Tensor], tuple[int, ...], list[tuple[int, ...]]]] = {
    "mlp": (_mlp, (TOKENS, WIDTH), [(WIDTH, WIDTH), (WIDTH,)]),
    "conv": (_conv, (2, CHANNELS, 6, 6), [(CHANNELS, CHANNELS, 3, 3), (CHANNELS,)]),
    "transformer": (
        _transformer,
        (2, TOKENS, WIDTH),
        [(3 * WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (WIDTH,)],
    ),
}


class Network:
    def __init__(self, kind: str, blocks: int, dtype: str, mode: str, seed: int) -> None:
        self._block, shape, shapes = NETWORKS[kind]
        self.blocks, self._each = blocks, len(shapes)
        random = torch.Generator().manual_seed(seed)
        drawn = [torch.randn(each, generator=random) for each in (shape, *shapes * blocks)]
        scaled = [drawn[0], *(w * (w[0].numel() ** -0.5 if w.dim() > 1 else 0.2) for w in drawn[1:])]
        inputs = [tensor.to(TORCH_DTYPES[dtype]) for tensor in scaled]
        module = make_fx(lambda *tensors: self._forward(tensors, 0, None)[0])(*inputs)
        self.program: Program = program_of(module, {f"x{n}": spec_of(tensor) for n, tensor in enumerate(inputs)})
        self.tensors = inputs
        if mode == "train":
            self.program = with_gradients(replace(self.program, mode="train"))
            self.tensors = [*inputs, *cotangents(self.program, inputs, "cpu")]
        self.eager = self.observed()
        dtypes = [output.dtype for output in self.eager.outputs]
        self.reference: Reference = reference_of_call(self.program, self.tensors, "cpu", dtypes)

    def _forward(self, inputs: Sequence[Tensor], faulty: int, fault: str | None) -> list[Tensor]:
        """The output, then the faulty block's input and output."""
        place, change = FAULTS[fault] if fault else ("", torch.clone)
        values = [inputs[0]]
        for n in range(self.blocks):

            def at(name: str, x: Tensor, is_faulty: bool = n == faulty) -> Tensor:
                return change(x) if is_faulty and name == place else x

            values.append(at("output", self._block(values[-1], inputs[1 + n * self._each :][: self._each], at)))
        return [values[-1], *values[faulty : faulty + 2]]

    def observed(self, faulty: int = 0, fault: str | None = None, wide: bool = False) -> Observation:
        """With `wide`, it is a right backend that rounds only at the end."""
        given = [tensor.double() if wide else tensor for tensor in self.tensors]
        outputs = with_backward(self.program, lambda *inputs: self._forward(inputs, faulty, fault)[:1])(given)
        rounded = [output.detach().to(self.tensors[0].dtype) for output in outputs]
        return Observation(rounded, self.tensors[: len(self.program.inputs)])

    def effects(self, faulty: int, fault: str) -> tuple[float, float]:
        """In f64, the relative change of the block's output, or the gradient that it gives back, and of the result."""

        def run(planted: str | None) -> list[Tensor]:
            inputs = [tensor.double().requires_grad_() for tensor in self.tensors[: len(self.program.inputs)]]
            last, before, after = self._forward(inputs, faulty, planted)
            if self.program.mode == "eval":
                return [after, last]
            inner, outer = torch.autograd.grad(last, [before, inputs[0]], self.tensors[-1].double())
            return [after, last, inner, outer]

        changes = [
            float(((new - old).norm() / old.norm()).detach()) for new, old in zip(run(fault), run(None), strict=True)
        ]
        return max(changes[::2]), max(changes[1::2])

    def verdict(self, seen: Observation) -> Entry:
        outcome = qualified(judge(seen, self.reference, self.eager), self.reference)
        return {"verdict": outcome.verdict, "reason": outcome.reason, "constrained": outcome.constrained}

    def on(self, name: str) -> Entry:
        """The verdict of a right backend."""
        if name in ("eager", "f64"):
            return self.verdict(self.observed(wide=name == "f64"))
        service = _service(name)
        compilation = Compilation(service.harness, self.program, service.backend.compile, service.features)
        try:
            seen = compilation.observe(0, self.tensors)
        except BackendRaised as raised:  # such as a backend that does not train
            return {"verdict": raised.outcome.verdict, "reason": raised.outcome.reason}
        return self.verdict(service.comparable(seen, ReferenceCall(0, self.tensors, self.reference, self.eager)))


_services: dict[str, Service] = {}


def _service(name: str) -> Service:
    if name not in _services:
        (entry,) = entry_points(group="difftest.backends", name=name)
        harness = Harness(Settings(device="cpu", full_size=True, resize=False), "cpu", lambda _: None)
        _services[name] = Service(entry.load()(Target()), harness)
    return _services[name]


def _entries(options: argparse.Namespace, done: set[str]) -> Iterator[Entry]:
    for dtype, blocks, kind, mode in itertools.product(options.dtypes, options.blocks, options.networks, options.modes):
        case = {"network": kind, "blocks": int(blocks), "dtype": dtype, "mode": mode, "seed": options.seed}
        places = sorted({0, int(blocks) // 2, int(blocks) - 1})
        trials: list[Entry] = [{"backend": name} for name in options.backends]
        trials += [{"fault": fault, "block": block} for fault in FAULTS for block in places] * options.faults
        trials = [trial | {"key": json.dumps(case | trial)} for trial in trials]
        if trials := [trial for trial in trials if trial["key"] not in done]:
            start = time.process_time()
            network = Network(kind, int(blocks), dtype, mode, options.seed)
            print(*case.values(), f"reference in {time.process_time() - start:.1f} s", flush=True)
        for trial in trials:
            if "backend" in trial:
                yield case | trial | network.on(trial["backend"])
                continue
            local, final = network.effects(trial["block"], trial["fault"])
            found = network.verdict(network.observed(trial["block"], trial["fault"])) if local else {}
            yield case | trial | {"local": local, "final": final} | found


def summary(entries: Sequence[Entry]) -> Iterator[str]:
    def row(title: str, chosen: list[Entry], good: Callable[[str], bool], meaning: str) -> str:
        counts = ", ".join(f"{n:,} {verdict}" for verdict, n in Counter(e["verdict"] for e in chosen).most_common())
        share = sum(good(entry["verdict"]) for entry in chosen) / len(chosen)
        return f"{title}: {share:.1%} of {len(chosen):,} {meaning} ({counts})"

    for dtype in dict.fromkeys(entry["dtype"] for entry in entries):
        own = [entry for entry in entries if entry["dtype"] == dtype]
        if dtype == "f32" and (chosen := [e for e in own if e.get("local", 0) >= 0.01]):
            yield row("f32, faults of 1% in their block", chosen, lambda v: v == "mismatch", "caught")
        if dtype != "f32" and (chosen := [e for e in own if e.get("final", 0) >= 0.25]):
            yield row(f"{dtype}, faults of 25% in the result", chosen, lambda v: v in PASSED, "passed")
        for name in dict.fromkeys(entry["backend"] for entry in own if "backend" in entry):
            if chosen := [
                e for e in own if e.get("backend") == name and e["verdict"] not in ("skipped", "unsupported")
            ]:
                yield row(f"{dtype}, {name}", chosen, lambda v: v in COMPARED, "conclusive")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    lists = {"backends": "eager,f64,inductor,xla", "dtypes": "f32,bf16,f16", "blocks": "2,8,24", "modes": "eval,train"}
    for name, default in (lists | {"networks": ",".join(NETWORKS)}).items():
        parser.add_argument(f"--{name}", type=lambda text: text.split(","), default=default)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-faults", dest="faults", action="store_false", help="check only the right backends")
    options = parser.parse_args()
    torch.set_num_threads(1)
    entries = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    with options.log.open("a") as log:
        for entry in _entries(options, {entry["key"] for entry in entries}):
            entries.append(entry)
            print(json.dumps(entry), file=log, flush=True)
    print("\n".join(summary(entries)))


if __name__ == "__main__":
    main()
