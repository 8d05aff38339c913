"""What one array's graph keeps for backward."""

from collections.abc import Iterator

from unleak.findings import SavedArray
from unleak.heap.graph import Search
from unleak.heap.shape import Buffer, Role
from unleak.heap.walk import Heap

_MOST_VISITS = 1_000


def saved_arrays(heap: Heap, array: object) -> tuple[SavedArray, ...]:
    """From the last operation to the first."""
    counted, found = set(), []
    for node in Search(heap.targets(array, Role.NODE), lambda node: heap.targets(node, Role.NODE)):
        shape = heap.shape(node)
        for label, target in heap.edges(node):
            if heap.shape(target).role is Role.NODE or label == shape.leaf_label:
                continue
            name = shape.spell(node, label, target).removeprefix("saved ")
            for saved, owner, buffer in _buffers(heap, target):
                is_shared = all(heap.shape(ref.source).role is not Role.NODE for ref in heap.route(owner))
                what, is_repeated = heap.shape(saved).describe(saved), buffer[:2] in counted
                counted.add(buffer[:2])
                found.append(
                    SavedArray(shape.describe(node), name, what, buffer.nbytes, buffer.device, is_shared, is_repeated)
                )
    return tuple(found)


def _buffers(heap: Heap, start: object) -> Iterator[tuple[object, object, Buffer]]:
    """Each buffer that `start` leads to outside any graph, with the array that shows it and the object that owns it."""

    def parts(obj: object) -> Iterator[object]:
        is_array = heap.shape(obj).role is Role.ARRAY
        for label, target in heap.edges(obj):
            if target in heap and heap.shape(target).role is not Role.NODE and not (is_array and "grad" in label):
                yield target

    reached, addresses = Search([start], parts, most=_MOST_VISITS), set()
    for owner in reached:
        if (buffer := heap.shape(owner).buffer(owner)) and buffer[:2] not in addresses:
            addresses.add(buffer[:2])
            array = next((obj for obj in reached.path(owner) if heap.shape(obj).role is Role.ARRAY), owner)
            yield array, owner, buffer
