"""When a series of sizes grows, is flat, or is undecided.

A series' floor is what it holds and never gives back. Its swing is what it builds up and does give back.
"""

ENOUGH_RISES = 3  # warm-up and one jump make two

# A point or a rise that is this many times as large as any other is a one-off, and is left out.
OUTLIER_FACTOR = 4
# A few samples seldom show a whole swing, the longest wait between two lumps, or the true rate. So growth must exceed
# the swing by this factor, and may be late, or be measured too high, by this factor.
MARGIN = 2

BLOCKS = 32  # a series with over twice as many points is judged by the least of each block, which noise hardly moves
SPIKE_POINTS = 8  # among fewer, a high point may be a sawtooth's only sample, so it must dwarf the range of the rest
SPIKE_LEVEL = 0.9  # of a spike's height. Its neighbours above this are the same spike, where a ramp's would be lower

# A straight floor under many spikes.
LINE_POINTS = 6  # two make any line, and noise puts four more on it less than once in a thousand series
LINE_MARGIN = 0.03  # of the line's gain, within which a point is on it
LINE_GAP = 0.5  # of the steps, between two such points: the latest snapshots are that far apart

# In swings.
RISE_SWINGS = 0.5  # a smaller rise of the floor counts only with the next
LEVEL_SWINGS = 1.5  # the last point may lie this far above the floor of a series that is level

BREAK_SHARE = 0.3  # of the steps since the first rise. A longer pause parts the latest growth from an earlier one,
BREAK_FACTOR = 3  # unless it is within this factor of another pause, as it is between regular lumps
WARM_UP_SHARE = 0.25  # of the steps of growth. The rate is taken from the rest
SCATTER_FACTOR = 3  # widens the interval of a rate, since a few points show only part of the scatter

PART_SHARE = 0.24  # of the steps of growth: it is cut into quarters at most, whose paces are compared
LEAST_PACE = 0.55  # of the slowest earlier part. Below it, a buffer may have filled
LEAST_FALLING_PACE = 0.85  # the same, where each part was slower than the one before, as it is in a filling cache
LEVEL_SHARE = 0.1  # of the steps. An end that is level for so long is flat, however few points it has
NEARLY_LEVEL_SHARE = 0.45  # of the steps, for an end that is level only within the swing or the noise

ESTIMATE_FACTOR = 4  # by which estimated steps may be too few
