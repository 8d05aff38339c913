"""An evaluation loop with no optimizer, and no `no_grad`."""

import torch
from torch import nn


def evaluate(model, batches):
    for images, masks in batches:
        prediction = model(images)
        loss = nn.functional.binary_cross_entropy_with_logits(prediction, masks)
        print("loss", loss.item())


torch.manual_seed(0)
stages = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU())]
segmenter = nn.Sequential(nn.Conv2d(3, 16, 1), *stages, nn.Conv2d(16, 1, 1)).eval()
evaluate(segmenter, ((torch.randn(4, 3, 64, 64), torch.rand(4, 1, 64, 64)) for _ in range(30)))
