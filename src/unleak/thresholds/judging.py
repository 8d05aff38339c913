"""How grave a growth is, and when it is explained, proved and announced."""

LEAST_DATA_RATE = 1_024  # bytes per step. Logging a few numbers at every step is no finding
MAJOR_GAIN = 1_000_000  # bytes. A leak outside the main loop, or in a brief process, matters from this size on
LEAST_NOTED = 10_000_000  # bytes. Less memory that is needed, soon freed, or stored by a brief loop is not reported
LARGE_BOUND = 100_000_000  # bytes. A leak that stops below this is only a note
MAJOR_TIME_SHARE = 0.2  # of the main loop's time. Another loop that runs for so long matters too
USED_FACTOR = 1.5  # times what one backward call has used. Growth beyond that is not for its sake
CARD_SHARE = 0.1  # of a GPU's memory. Less is lost to fragments and to the driver in any healthy job
LOST_SHARE = 0.25  # of the snapshots that were judged. A few are lost to other threads' locks in any run
LEAST_SECONDS = 3.0  # after its last import, for a program without steps to be judged against time
MOST_IN_FLIGHT = 16  # items that may belong to the steps under way, or that a loader may have read ahead

CERTAIN_STEPS = 40  # of growth, after which a leak is announced
CERTAIN_STEPS_WITHIN_PASS = 500  # the same within one pass of an inner loop, whose end may yet release it

# A leak is proved again once it is this many times as large. If memory would run out before then, it is announced now.
REPEAT_FACTOR = 4
PROVE_AGAIN_AT_END = 1.1  # the same at the end of its loop, so that the report's proof is of about all of it
EXPLAIN_AGAIN, EXPLAIN_AGAIN_WITHOUT_LINE = 10, 2  # the same for its explanation, which costs more

BOOKKEEPING_SHARE = 0.01  # of a leak on a GPU: what the allocator and the driver may keep about it on the host
ORPHANS_RATE_SHARE = 0.25  # of a holder's rate. Smaller untraceable growth is within the error of its proof
