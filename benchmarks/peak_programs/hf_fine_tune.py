"""GPT-2 in a hand-written loop, as the Transformers tutorial has it."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=12000, n_embd=96, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model.train()
for _ in range(30):
    ids = torch.randint(12000, (4, 128))
    outputs = model(input_ids=ids, labels=ids)
    loss = outputs.loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("loss", loss.item())
