"""What is known of the moment at which an allocation failed: from the error's message, or else from the counters."""

from dataclasses import replace

from unleak import frameworks
from unleak.findings import OutOfMemory
from unleak.frameworks import cuda_driver
from unleak.heap.shape import HOST


def figures_of(error: BaseException) -> OutOfMemory | None:
    """None if it is no out-of-memory error. The judge adds the cause."""
    if (said := frameworks.failed_allocation(error)) is None or said.device == HOST:
        return said
    if said.reserved is not None:
        return said
    uses = frameworks.device_counters().read_with_driver()
    unused = cuda_driver.current_device() if said.device == cuda_driver.KIND else HOST
    device = said.device if ":" in said.device else max(uses, key=lambda name: uses[name].reserved, default=unused)
    card = cuda_driver.card_use(device)
    if (use := uses.get(device)) is None:  # there may have been no room even for a context
        return OutOfMemory(device, said.requested, card.capacity, card.free, driver=0) if card else OutOfMemory(device)
    # Unwinding has since freed the step's temporaries, but only into the allocator's cache.
    return replace(
        said,
        device=device,
        capacity=said.capacity or (card.capacity if card else use.capacity or None),
        free=use.free if said.free is None else said.free,
        reserved=use.reserved if said.allocated is None else None,
        driver=None if use.is_whole_card else use.driver,
    )
