"""How a growth gets its kind and its holder."""

VIEW_FACTOR = 1.9  # a view is worth copying if its base is this many times larger. Under 2, so that a half counts
SMALLEST_PAYLOAD = 1_024  # bytes. Anything smaller than a graph node is not worth pointing at
LEAST_SPENT_STATE = 1_000_000  # bytes left on a graph node after backward. Less hardly changes the peak
COLLECTED_OBJECTS = 700  # in the garbage of one step. So many start a collection, by Python's default threshold
LEAST_PINNED_HOLES = 8  # free blocks behind a holder's items. Any few items lie beside some by chance
PINNED_SHARE = 0.1  # of the free memory that was gained. Only some of an item's blocks can be seen from Python
CONTAINER_SHARE = 0.7  # of a growth, that a container's items must add up to for it to be the holder
