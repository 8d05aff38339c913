"""Which of the series that grow, or are undecided, count."""

UNBROKEN_PACE = 0.3  # of the rate, in each of the latest parts, for a measure that is noisy
UNBROKEN_PART = 0.12  # of the steps of growth. A shorter part shows mostly noise
PILED_STEPS = 8  # the steps' worth of garbage that must wait at once. Less goes with the next collection
LEAST_ITEM_SHARE = 0.05  # of the mean size. Later items that are smaller are not the same growth

DENSE_FACTOR = 2  # times as many readings of total memory as snapshots, for them to overrule the snapshots
MOST = 0.5  # what accounts for more than this share of something is taken to explain it
UNDECIDED_METER_FACTOR = 5  # times the least gain, for each of two late rises in total memory to leave it undecided

EVERY_STEP_SHARE = 0.75  # of the intervals must rise, for growth to belong to each step of a loop

SMALLEST_SITE = 100  # bytes. One object is about that, and there are very many such sites
LEAST_RATE = 16  # bytes per step: two pointers
LEAST_ORPHAN_RATE = 4_000  # slower growth that no variable leads to is the libraries' own bookkeeping
LEAST_GARBAGE = 256_000  # bytes of buffers in waiting cycles. Every program has some small ones
# What no site explains needs a rate per step and a total gain, because allocators and caches drift.
LEAST_ALLOCATED_GAIN = 400_000  # bytes that no path accounts for. Allocators keep less than this at hand
LEAST_MAPPED_GAIN = 10_000_000  # bytes outside the allocators, where libraries touch their own data bit by bit
LARGE_GAIN = 32_000_000  # bytes: more than resident memory drifts. Growth that adds up to this counts at any rate
WARM_UP_RISES, SMALL_RISES_SHARE = 6, 0.25  # fragments gain this share of the total without their largest rises
LEAST_RESIDENT = (250_000, LARGE_GAIN)  # the rate and the gain for resident memory
