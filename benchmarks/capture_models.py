"""Write the bundled traces of current architectures: `python benchmarks/capture_models.py traces`.

Each model is built from its `transformers` config, with the widths of a published size, few layers and random
weights. Nothing is downloaded.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from difftest.api import capture
from difftest.capture.choosing import varied_first
from difftest.capture.files import Files
from difftest.inputs import prepare
from difftest.sources import Case, load, select

ROWS = 480
CHAINS = 240
# In elements, after scaling down: written-out values and some shapes keep a case at its recorded size.
LARGEST_ROW = 2**23 + 2**21
LARGEST_CHAIN = 2**22
# Real vocabularies are up to five times this, which changes only one size.
VOCABULARY = 32000
LABELS = {number: str(number) for number in range(1000)}

Step = Callable[[], object]


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, shape)


def _padded(batch: int, length: int) -> torch.Tensor:
    """An attention mask whose first sequence is padded on the left."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, :5] = 0
    return mask


def _training(model: Any, optimizer: Callable[..., torch.optim.Optimizer], **batch: Any) -> Step:
    model.train()
    update = optimizer(model.parameters(), lr=1e-4)

    def step() -> None:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        update.step()

    return step


def _generating(model: Any, **options: Any) -> Step:
    """Prefill, then decode with a KV cache."""
    model.eval()
    prompt, mask = _tokens(2, 37), _padded(2, 37)
    return lambda: model.generate(prompt, attention_mask=mask, max_new_tokens=3, pad_token_id=0, **options)


def _llama() -> Any:
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama() -> Step:
    model = _llama()
    sampling = _generating(model, do_sample=True, top_k=50, top_p=0.9, temperature=0.7, repetition_penalty=1.1)
    static = _generating(model, cache_implementation="static", disable_compile=True)
    return lambda: (sampling(), static())


def llama_training() -> Step:
    tokens = _tokens(1, 24)
    return _training(_llama(), torch.optim.SGD, input_ids=tokens, labels=tokens)


def mixtral() -> Step:
    config = hf.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=8,
        output_router_logits=True,
    )
    tokens = _tokens(2, 33)
    return _training(hf.MixtralForCausalLM(config), torch.optim.SGD, input_ids=tokens, labels=tokens)


def vit() -> Step:
    model = hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=1, id2label=LABELS))
    return _training(model, torch.optim.AdamW, pixel_values=torch.randn(2, 3, 224, 224), labels=torch.tensor([7, 940]))


def convnext() -> Step:
    model = hf.ConvNextV2ForImageClassification(hf.ConvNextV2Config(depths=[1, 1, 1, 1], id2label=LABELS))
    images = torch.randn(2, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return _training(model, torch.optim.SGD, pixel_values=images, labels=torch.tensor([7, 940]))


def resnet() -> Step:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(depths=[1, 1, 1, 1], id2label=LABELS))
    return _training(model, torch.optim.SGD, pixel_values=torch.randn(2, 3, 224, 224), labels=torch.tensor([7, 940]))


def whisper() -> Step:
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(encoder_layers=1, decoder_layers=1))
    return _training(model, torch.optim.SGD, input_features=torch.randn(1, 80, 3000), labels=_tokens(1, 19))


def t5() -> Step:
    model = hf.T5ForConditionalGeneration(hf.T5Config.from_dict({"num_layers": 1, "decoder_start_token_id": 0}))
    return _training(
        model, torch.optim.AdamW, input_ids=_tokens(2, 41), attention_mask=_padded(2, 41), labels=_tokens(2, 17)
    )


MODELS = (llama, llama_training, mixtral, vit, convnext, resnet, whisper, t5)


def _affordable(cases: Iterable[Case]) -> Iterator[Case]:
    for case in cases:
        if prepare(case.program, "cpu").elements <= (LARGEST_ROW if case.op else LARGEST_CHAIN):
            yield case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    files = Files(parser.parse_args().out, "transformers")
    files.check()
    with tempfile.TemporaryDirectory() as folder:
        for build in MODELS:
            torch.manual_seed(0)
            step = build()
            with capture(folder, build.__name__.replace("_", "-"), chains=CHAINS) as seen:
                step()
            del step
            print(f"{seen.model}: {seen.calls:,} calls, {seen.rows} rows, {seen.chains} chains", flush=True)
        cases = load([folder]).cases
    rows = list(itertools.islice(_affordable(select(case for case in cases if case.op)), ROWS))
    candidates = [case for case in cases if not case.op]
    ordered = (candidates[n] for n in varied_first([case.program for case in candidates]))
    chains = list(itertools.islice(_affordable(ordered), CHAINS))
    versions = f"torch {torch.__version__} and transformers {hf.__version__}"
    files.write(sorted(rows, key=lambda case: (case.op, case.args)), chains, [f"Captured with {versions}."], {})


if __name__ == "__main__":
    main()
