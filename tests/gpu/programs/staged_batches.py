"""Uses up batches that were pinned in advance. PyTorch keeps their blocks, so held memory falls and the total is flat."""

import ctypes
import sys

import torch

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def main(device, leaky):
    staged = list(map(torch.Tensor.pin_memory, torch.ones(30, 1 << 18)))
    for _ in range(30):
        print(staged.pop().to(device).sum().item())
        if leaky:
            ctypes.memset(libc.malloc(1 << 20), 1, 1 << 20)  # the leak


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "leaky")
