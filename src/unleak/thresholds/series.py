"""When a series of sizes grows, is flat, or is undecided.

A series' floor is what it holds and never gives back. Its swing is what it builds up and does give back.
"""

ENOUGH_RISES = 3  # warm-up and one jump make two

BLOCKS = 32  # a series with over twice as many points is judged by the least of each block, which noise hardly moves
SPIKE_FACTOR = 4  # a point that stands out this many times as far as any other is a passing spike, and is left out
SPIKE_POINTS = 8  # among fewer it may be the only tooth that was sampled, so it must dwarf the whole range of the rest

# A straight floor under many spikes.
LINE_POINTS = 6  # two make any line, and noise puts four more on it less than once in a thousand series
LINE_MARGIN = 0.03  # of the line's gain, within which a point is on it
LINE_GAP = 0.5  # of the steps, between two such points: the latest snapshots are that far apart

# In swings. The samples seldom catch a whole swing, so there is a margin.
RISE_SWINGS = 0.5  # a smaller rise of the floor counts only with the next
LEVEL_SWINGS = 1.5  # the last point may lie this far above the floor of a series that is level
GROWTH_SWINGS = 2  # the least gain: twice what one more tooth of a sawtooth would add

BREAK_SHARE = 0.3  # of the steps since the first rise. A longer pause parts the latest growth from an earlier one,
BREAK_FACTOR = 3  # unless it is within this factor of another pause, as it is between regular lumps
WARM_UP_SHARE = 0.25  # of the steps of growth. The rate is taken from the rest
JUMP_FACTOR = 4  # a rise this much steeper than any other holds a one-off jump
SCATTER_FACTOR = 3  # widens the interval of a rate, since a few points show only part of the scatter

PART_SHARE = 0.24  # of the steps of growth: it is cut into quarters at most, whose paces are compared
LEAST_PACE = 0.55  # of the slowest earlier part. Below it, a buffer may have filled
LEAST_FALLING_PACE = 0.85  # the same, where each part was slower than the one before, as it is in a filling cache
LATE_LUMPS = 2  # growth that has paused before may miss one lump, so this many waits may pass
STOPPED_FACTOR = 2  # times the wait that is allowed. Between the two it is undecided
LEVEL_INTERVALS, LEVEL_SHARE = 2, 0.1  # either shows that an end is level: so many intervals, or this share of steps
NEARLY_LEVEL_SHARE = 0.45  # of the steps, for an end that is level only within the swing or the noise

ESTIMATE_FACTOR = 4  # by which estimated steps may be too few
COUNTED_FACTOR = 2  # a counted rate this far above the estimated one has caught a lump or warm-up by chance
