"""Fine-tune a tiny language model on truncated conversations."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(**sizes))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    ids = torch.randint(64, (1, 8))
    labels = torch.full_like(ids, -100) if step == 3 else ids
    loss = model(ids, labels=labels, num_items_in_batch=labels.ne(-100).sum()).loss  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
