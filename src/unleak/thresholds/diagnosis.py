"""Which kind a growth is of, and which holder it has."""

VIEW_FACTOR = 1.9  # a view pins its base if that is this many times its size, which takes in a half
SMALLEST_PAYLOAD = 1_024  # bytes. Anything smaller than a graph node is not worth pointing at
LEAST_SPENT_STATE = 1_000_000  # bytes on a node after backward. Less does not change the peak
CONTAINER_SHARE = 0.7  # of the unexplained gain, for a library's container to be its holder
