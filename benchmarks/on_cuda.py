"""Importing this puts a program's tensors on the GPU. Those that steer the program stay on the host, since the stand-in
computes no values: the order of a data set, and an ODE's time points."""

import functools

import torch

_MOST_TIME_POINTS = 64

torch.backends.cudnn.enabled = False  # the stand-in has no cuDNN
torch.backends.cuda.enable_cudnn_sdp(False)
torch.set_default_tensor_type(torch.cuda.FloatTensor)
for name in ("randperm", "linspace"):
    setattr(torch, name, functools.partial(getattr(torch, name), device="cpu"))


def _to(tensor, *arguments, move=torch.Tensor.to, **options):
    is_times = tensor.is_cpu and tensor.is_floating_point() and tensor.dim() == 1 and len(tensor) <= _MOST_TIME_POINTS
    return (
        tensor if is_times and arguments and type(arguments[0]) is torch.device else move(tensor, *arguments, **options)
    )


def _cat(tensors, *arguments, join=torch.cat, **options):
    is_mixed = any(tensor.is_cuda for tensor in tensors)
    return join([tensor.cuda() for tensor in tensors] if is_mixed else tensors, *arguments, **options)


torch.Tensor.to, torch.cat = _to, _cat
