"""A small Llama from its stock configuration, as a file for `difftest check`. It needs transformers."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM


class Model(LlamaForCausalLM):
    pass


def get_init_inputs() -> list[Any]:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return [LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)]  # type: ignore[arg-type]


def get_inputs() -> list[Any]:
    return [torch.randint(256, (2, 16))]
