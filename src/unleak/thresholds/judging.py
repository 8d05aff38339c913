"""How grave a growth is, and when it is explained, proved and announced."""

LEAST_DATA_RATE = 1_024  # bytes per step. Logging a few numbers at every step is no finding
LARGE_BOUND = 100_000_000  # bytes. A leak that stops below this is only a note
LEAST_NOTED = 10_000_000  # bytes. Less memory that is needed, or soon freed, is not worth a note
USED_FACTOR = 1.5  # times what one backward has used. Growth that goes on beyond that is not for its sake
USED_SHARE = 0.5  # of the nodes that were sampled. The rest may be side results
OVERHEAD_SHARE = 0.5  # unexplained growth below this share of the explained is the allocator's overhead
MAJOR_GAIN, MAJOR_TIME_SHARE = 1_000_000, 0.2  # either makes a leak matter in a loop that is not the main one
MAJOR_DATA = 10_000_000  # bytes that a brief loop over a model must store to matter, as an evaluation after training
LOST_SHARE = 0.25  # of the snapshots that were judged. A few are lost to other threads' locks in any run

LEAST_UNSEEN_NODES = 12  # one for each step of the shortest loop, which may have run while nothing was followed
LEAST_SECONDS = 3.0  # after its last import, for a program without steps to be judged against time

# A leak is announced once it has lasted longer than a span of backpropagation or a buffer that fills.
CERTAIN_STEPS, CERTAIN_STEPS_WITHIN_PASS = 40, 500  # the end of an inner loop may yet release it
URGENT_FACTOR = 4  # or sooner, if memory runs out within this many times its age

# Explaining and proving cost time, so they are repeated only when the gain has grown by a factor.
NOTES_AT = 4  # the snapshot at which warm-up is over
EXPLAIN_AGAIN, EXPLAIN_AGAIN_WITHOUT_LINE = 10, 2
PROVE_AGAIN, PROVE_AGAIN_AT_END = 4, 1.1
PROOF_RISE = 1_000  # bytes between two snapshots, below which the next needs no copy for proofs

ORPHANS_RATE_SHARE, ORPHANS_FREED_SHARE = 0.25, 0.6  # orphans belong to a holder if so large, and freed with it

# Where steps run concurrently, fewer items than this may belong to those under way, if so few of the steps gained one.
MOST_IN_FLIGHT, IN_FLIGHT_SHARE = 16, 0.5
