"""What is known of the moment at which an allocation failed: from the error's message, or else from the counters."""

from dataclasses import asdict, replace
from typing import Any

from unleak import frameworks
from unleak.findings import OutOfMemory
from unleak.frameworks import cuda_driver
from unleak.heap.shape import HOST


def figures_of(error: BaseException) -> OutOfMemory | None:
    """None if it is no out-of-memory error. The judge adds the cause."""
    if (said := frameworks.failed_allocation(error)) is None or said.device == HOST:
        return said
    uses = frameworks.device_counters().read_with_driver()
    device = said.device or max(uses, key=lambda name: uses[name].reserved, default=HOST)
    card, counted = cuda_driver.card_use(device) if device in uses else None, OutOfMemory(device)
    if use := uses.get(device):
        # Unwinding has freed the step's temporaries, so of the free blocks only the fragments were free before too.
        freed, is_own = use.cached - use.fragments, use.driver is not None and not use.is_whole_card
        counted = OutOfMemory(
            device,
            capacity=card.capacity if card else use.capacity or None,
            free=use.free,
            allocated=use.allocated + freed,
            reserved=use.reserved,
            driver=use.driver if is_own else None,
        )
    figures: dict[str, Any] = {name: value for name, value in asdict(said).items() if type(value) is int}
    return replace(counted, **figures)
