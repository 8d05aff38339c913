"""A character model with an unrolled cell, a hand-written update and no optimizer."""

import torch
from torch import nn

torch.manual_seed(0)
embedding, cell, decoder = nn.Embedding(3000, 64), nn.GRUCell(64, 128), nn.Linear(128, 3000)
parameters = [*embedding.parameters(), *cell.parameters(), *decoder.parameters()]
step = 0
while step < 30:
    text = torch.randint(3000, (25, 32))
    state, outputs = torch.zeros(32, 128), []
    for characters in text[:-1]:
        state = cell(embedding(characters), state)
        outputs.append(decoder(state))
    scores = torch.cat(outputs)
    loss = nn.functional.cross_entropy(scores, text[1:].flatten())
    loss.backward()
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
    print("loss", loss.item())
    step += 1
