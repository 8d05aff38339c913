"""When a child process grows. Only its resident memory is known, against time."""

WARM_UP_SHARE = 1 / 3  # of its life, in which it loads its data and fills its queue
ENDING_SHARE = 1 / 6  # of the rest: a worker idles once the last batch is under way, and then lets go of everything
LEAST_GAIN = 16_000_000  # resident memory drifts by this much
SNAPSHOTS, SECONDS = 2, 120.0  # in its life: either shows that it worked beside the loop, like a worker

# When a forked worker is told that it copies its parent's pages.
LEAST_COPIED = 32_000_000  # any worker copies some megabytes of the interpreter's own
LARGE_ITEMS = 20_000  # in the container that is named
