"""Records losses, parameters and outputs in a trial of `unleak fix`, to show that an edit changes no result."""

import itertools
import threading
from typing import Any

from unleak.frameworks.reader import Note


def probe(torch: Any, note: Note) -> None:
    import hashlib  # it loads OpenSSL, which only a trial should pay for

    def on_host(tensor: Any) -> Any:
        """A copy. Computing on a GPU, or only gathering a strided view there, would add to the memory under test."""
        tensor = tensor.detach()
        if type(tensor) is not torch.Tensor or tensor.is_cpu or tensor.is_contiguous():
            return tensor.to("cpu", copy=True)
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.as_strided((span,), (1,)).cpu().as_strided(tensor.shape, tensor.stride()).contiguous()

    def digest(tensors: Any) -> str:
        hashed = hashlib.blake2b(digest_size=8)
        for tensor in tensors:
            flat = on_host(tensor).flatten().view(torch.uint8)
            hashed.update(bytes(flat.untyped_storage()) if flat.numel() < 64 else _sums(flat))
        return hashed.hexdigest()

    def _sums(flat: Any) -> bytes:
        """A checksum that any changed byte alters, and that needs no NumPy."""
        rows = flat[: flat.numel() // 61 * 61].view(-1, 61)
        return repr((rows.sum(0).tolist(), flat[rows.numel() :].tolist())).encode()

    def is_recording() -> bool:
        """Reading a value would then change what is recorded, or spoil the capture of a CUDA graph."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return True
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def noting_losses(outputs: Any, *arguments: Any, **options: Any) -> Any:
        if not is_recording():
            note("loss", lambda: digest(outputs))
        return make_grads(outputs, *arguments, **options)

    def after_step(optimizer: Any, *_: object) -> None:
        if not is_recording():
            groups = (group["params"] for group in optimizer.param_groups)
            note("parameters", lambda: digest(itertools.chain.from_iterable(groups)))

    def before_module(*_: object) -> None:
        if not is_recording():
            calls.depth = getattr(calls, "depth", 0) + 1

    def after_module(module: object, inputs: object, output: Any) -> None:
        """Without a graph some modules take a faster path, which rounds differently."""
        if not is_recording():
            calls.depth -= 1
            if not calls.depth:
                note("output", lambda: sum(map(square_sum, torch.utils._pytree.tree_leaves(output))))

    def square_sum(leaf: Any) -> float:
        if not isinstance(leaf, torch.Tensor):
            return 0.0
        return float((leaf.detach() if leaf.is_cpu else on_host(leaf)).float().square().sum())

    calls = threading.local()
    # Both `backward` and `grad` call it first, so no frame of ours is around their work.
    make_grads, torch.autograd._make_grads = torch.autograd._make_grads, noting_losses
    __import__("torch.optim.optimizer", fromlist=["*"]).register_optimizer_step_post_hook(after_step)
    torch.nn.modules.module.register_module_forward_pre_hook(before_module)
    torch.nn.modules.module.register_module_forward_hook(after_module, always_call=True)
