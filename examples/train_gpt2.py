"""One training step of the pretrained DistilGPT2, which it downloads. Needs `transformers`.

difftest capture --out gpt2-traces examples/train_gpt2.py
difftest run --traces gpt2-traces
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A compiler may reorder a sum, fuse two loops or drop a copy, as long as nobody can tell from the result.",
    "When somebody can tell, the shortest program that shows it is the best report.",
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(NAME)
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
loss.backward()
optimizer.step()
print(f"loss {loss.item()!r}")
