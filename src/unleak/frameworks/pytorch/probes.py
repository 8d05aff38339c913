"""Records losses, parameters and outputs in a trial of `unleak fix`, to show that an edit changes no result."""

import itertools
import threading
from typing import Any

from unleak.frameworks.reader import Note


def probe(torch: Any, note: Note) -> None:
    import hashlib  # it loads OpenSSL, which only a trial should pay for

    def digest(tensors: Any) -> str:
        hashed = hashlib.blake2b(digest_size=8)
        for tensor in tensors:
            flat = tensor.detach().to("cpu", copy=True).flatten().view(torch.uint8)
            hashed.update(bytes(flat.untyped_storage()) if flat.numel() < 64 else _sums(flat))
        return hashed.hexdigest()

    def _sums(flat: Any) -> bytes:
        """A checksum that any changed byte alters, and that needs no NumPy."""
        rows = flat[: flat.numel() // 61 * 61].view(-1, 61)
        return repr((rows.sum(0).tolist(), flat[rows.numel() :].tolist())).encode()

    def is_recording() -> bool:
        return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())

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
        return float(leaf.detach().float().square().sum()) if isinstance(leaf, torch.Tensor) else 0.0

    calls = threading.local()
    # Both `backward` and `grad` call it first, so no frame of ours is around their work.
    make_grads, torch.autograd._make_grads = torch.autograd._make_grads, noting_losses
    __import__("torch.optim.optimizer", fromlist=["*"]).register_optimizer_step_post_hook(after_step)
    torch.nn.modules.module.register_module_forward_pre_hook(before_module)
    torch.nn.modules.module.register_module_forward_hook(after_module, always_call=True)
