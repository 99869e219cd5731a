"""Does `difftest check` catch a 10% fault in one block of a real model, and name that block?

    python benchmarks/models.py LOG [--models llama,resnet] [--dtypes bf16] [--faults none,lowering] [--trials 1]

It goes on from what LOG has. The faults are those of `planted_blocks.py`, loaded with `--setup`.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_LANGUAGE = "vocab_size=256, num_hidden_layers=12, hidden_size=64, intermediate_size=128, num_attention_heads=4"
_TOKENS = "torch.randint(256, (2, 16))"
# The class, its configuration, its input, and the names of its blocks.
MODELS = {
    "llama": ("LlamaForCausalLM", f"LlamaConfig({_LANGUAGE}, num_key_value_heads=2)", _TOKENS, "model.layers.{0}"),
    "gpt2": (
        "GPT2LMHeadModel",
        "GPT2Config(vocab_size=256, n_layer=12, n_embd=64, n_head=4)",
        _TOKENS,
        "transformer.h.{0}",
    ),
    "mixtral": (
        "MixtralForCausalLM",
        f"MixtralConfig({_LANGUAGE}, num_key_value_heads=2, num_local_experts=4)",
        _TOKENS,
        "model.layers.{0}",
    ),
    "resnet": (
        "ResNetForImageClassification",
        "ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[3, 3, 3, 3], layer_type='basic')",
        "torch.randn(4, 3, 64, 64).to(DTYPE)",
        "resnet.encoder.stages.{1}.layers.{2}",
    ),
}
DTYPES = {"f32": "float32", "bf16": "bfloat16"}
FAULTS = ("none", "lowering", "pass", "backward lowering", "backward pass")
BLOCKS = 12
_FILE = """\
import torch
import transformers

DTYPE = torch.{dtype}


def Model():
    return transformers.{name}(transformers.{config}).to(DTYPE)


def get_init_inputs():
    return []


def get_inputs():
    return [{example}]
"""


def trial(model: str, dtype: str, fault: str, number: int, more: list[str]) -> dict[str, Any]:
    name, config, example, pattern = MODELS[model]
    chance = random.Random(f"{model} {dtype} {fault} {number}")
    place = chance.randrange(BLOCKS)
    block = pattern.format(place, *divmod(place, 3))
    mode = "train" if "backward" in fault or (fault == "none" and number % 2 == 0) else "eval"
    with tempfile.TemporaryDirectory() as folder:
        file, planted = Path(folder) / f"{model}.py", Path(folder) / "planted"
        file.write_text(_FILE.format(dtype=DTYPES[dtype], name=name, config=config, example=example))
        command = [sys.executable, "-m", "difftest", "check", str(file), "--backends", "inductor", "--mode", mode]
        command += ["--values", "normal", "--no-timing", "--out", f"{folder}/run", *more]
        command += ["--setup", str(Path(__file__).with_name("planted_blocks.py"))] * (fault != "none")
        wish = {"block": block, "fault": fault, "choice": chance.random(), "note": str(planted)}
        began = time.monotonic()
        subprocess.run(command, env=os.environ | {"PLANTED": json.dumps(wish)}, capture_output=True, check=False)
        result = json.loads(Path(folder, "run/results.jsonl").read_text().splitlines()[-1])
        node = planted.read_text() if planted.exists() else None
    module = (result["where"] or {}).get("module") or ""
    is_placed = result["verdict"] == "mismatch" and f"{module}.".startswith(f"{block}.")
    kept = {key: result[key] for key in ("verdict", "where", "kernels_judged", "kernels_unjudged", "reason")}
    about = {"model": model, "dtype": dtype, "fault": fault, "trial": number, "mode": mode, "block": block}
    return about | {"node": node, "placed": is_placed, "seconds": round(time.monotonic() - began)} | kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    for name, choices in (("models", MODELS), ("dtypes", DTYPES), ("faults", FAULTS)):
        parser.add_argument(f"--{name}", default=",".join(choices))
    parser.add_argument("--trials", type=int, default=2)
    args, more = parser.parse_known_args()
    rows = [json.loads(line) for line in args.log.read_text().splitlines()] if args.log.exists() else []
    done = {(row["trial"], row["model"], row["dtype"], row["fault"]) for row in rows}
    for key in itertools.product(
        range(args.trials), *(each.split(",") for each in (args.models, args.dtypes, args.faults))
    ):
        if key not in done:
            rows.append(trial(key[1], key[2], key[3], key[0], more))
            with args.log.open("a") as log:
                print(json.dumps(rows[-1]), file=log)
    planted, clean = [row for row in rows if row["node"]], [row for row in rows if row["fault"] == "none"]
    caught, placed = sum(row["verdict"] == "mismatch" for row in planted), sum(row["placed"] for row in planted)
    print(f"{len(planted)} faults: {caught} caught, {placed} placed in their block")
    shares = [
        row["kernels_judged"] / (row["kernels_judged"] + row["kernels_unjudged"])
        for row in clean
        if row["kernels_judged"]
    ]
    passed = sum(row["verdict"] in ("match", "imprecise") for row in clean)
    print(f"{len(clean)} without a fault: {passed} pass, with {min(shares, default=0):.1%} of kernels judged, or more")


if __name__ == "__main__":
    main()
