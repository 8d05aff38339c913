"""What one array's graph keeps for backward."""

from collections.abc import Iterator

from unleak.findings import SavedArray
from unleak.heap.shape import Buffer, Role
from unleak.heap.walk import Heap

_MOST_VISITS = 1_000


def saved_arrays(heap: Heap, array: object) -> tuple[SavedArray, ...]:
    """From the last operation to the first."""
    nodes = [target for _, target in heap.edges(array) if heap.shape(target).role is Role.NODE]
    seen, counted, found = set(map(id, nodes)), set(), []
    for node in nodes:  # grows as it goes
        shape = heap.shape(node)
        for label, target in heap.edges(node):
            if heap.shape(target).role is Role.NODE:
                nodes += [] if id(target) in seen else [target]
                seen.add(id(target))
            elif label != shape.leaf_label:
                name = shape.spell(node, label, target).removeprefix("saved ")
                for saved, owner, buffer in _buffers(heap, target):
                    is_shared = all(heap.shape(ref.source).role is not Role.NODE for ref in heap.route(owner))
                    what = heap.shape(saved).describe(saved)
                    is_repeated = buffer[:2] in counted
                    counted.add(buffer[:2])
                    found.append(
                        SavedArray(
                            shape.describe(node), name, what, buffer.nbytes, buffer.device, is_shared, is_repeated
                        )
                    )
    return tuple(found)


def _buffers(heap: Heap, start: object) -> Iterator[tuple[object, object, Buffer]]:
    """Each buffer that `start` leads to without a graph, with the array that shows it and the object that owns it."""
    pending: list[tuple[object, object]] = [(start, None)]
    seen, addresses = {id(start)}, set()
    for obj, array in pending:
        shape = heap.shape(obj)
        array = obj if array is None and shape.role is Role.ARRAY else array
        if (buffer := shape.buffer(obj)) and buffer[:2] not in addresses:
            addresses.add(buffer[:2])
            yield obj if array is None else array, obj, buffer
        for label, target in heap.edges(obj) if len(pending) < _MOST_VISITS else ():
            is_gradient = array is not None and "grad" in label
            if (
                target in heap
                and id(target) not in seen
                and heap.shape(target).role is not Role.NODE
                and not is_gradient
            ):
                seen.add(id(target))
                pending.append((target, array))
