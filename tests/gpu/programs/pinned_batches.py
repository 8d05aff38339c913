"""Keeps a corner of each batch, and with it the whole batch: pinned memory on a GPU, a worker's shared memory without."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Ramps(Dataset):
    def __len__(self):
        return 30 * 16

    def __getitem__(self, index):
        return torch.full((16_384,), index / 100)


def main(device, leaky):
    torch.manual_seed(0)
    model = nn.Linear(16_384, 4).to(device)
    previews = []
    for batch in DataLoader(Ramps(), batch_size=16, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        loss = model(batch.to(device, non_blocking=True)).square().mean()
        loss.backward()
        print(loss.item())
        if leaky:
            previews.append(batch[0, :4])  # the leak
        else:
            previews.append(batch[0, :4].tolist())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "leaky")
