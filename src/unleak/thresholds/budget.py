"""How much memory the copies of the program may take."""

LEAST_BYTES, PROGRAM_SHARE = 300_000_000, 0.25  # the budget is the larger of these
ROOM_SHARE = 0.5  # and at most this share of what would be left without them

# Shares of the budget.
CROWDED_SHARE = 0.25  # in the copies that wait. The program then lets them be judged before it makes another
WALK_SHARE = 0.5  # that the copy which is being examined may take for its walk
DROPPING_SHARE = 0.4  # beyond that. The newest copy is then dropped, which leaves time before the budget is reached

SCARCE_FACTOR = 4  # times a copy's size. With less free memory, the copies for its proofs are weighed too
POLL_SECONDS, POLL_SHARE = 0.02, 0.1  # between two readings, and the share of a processor that they may take
LONGEST_WAIT = 30.0  # seconds, of the program for its copies
