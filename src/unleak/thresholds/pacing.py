"""When the agent looks: at which steps it takes snapshots, and how closely it follows the program in between.

Costs are counted in events, not read from a clock, so a busy machine gets the same snapshots as an idle one.
"""

# A burst is the fewest snapshots that can show growth. Every loop begins with one, and so does every new rise.
FIRST_STEP = 2  # the first one is warm-up
RISES, BURST_GAP = 3, 3  # growth takes three rises in a row. At this gap they fit into a loop of a dozen steps
BURST_SNAPSHOTS = RISES + 1
BURST_STEPS = FIRST_STEP + BURST_GAP * RISES
FEWEST_STEPS = BURST_STEPS + 1  # a shorter loop gets no verdict, unless its steps are long
SLOW_SECONDS = 0.25  # a burst has no gaps if steps take this long
LATER_STEPS = (8, 11, 20, 32, 46, 67)  # the gaps differ, so that no sawtooth is always seen in the same phase
BACKOFF, LIGHT_BACKOFF = 2, 5  # after those. A light loop has so many steps that doubling would be too dense
LOADING_SNAPSHOTS = 2  # in a later burst of a light loop that is known to grow: enough to measure its rate
CLOSING_STEPS = 2  # since the last snapshot. With fewer, one at the loop's end would tell nothing new
TURN_SECONDS = 1.0  # for which an early step waits while another thread takes a snapshot, or many would pass unseen
# The recent part of a loop, as a share of its steps. Growth has stopped if that has no new peak, and a loop whose
# verdict is undecided gets a snapshot in each such part.
RECENT_SHARE = 1 / 8

# Between snapshots the memory in use is read, and a change in its growth gets a burst of its own.
READINGS_PER_DOUBLING = 64  # of the steps
METER_SHARE = 0.2  # of the time between two readings, above which they cost too much
RISE_BYTES, RISE_RATE = 2_000, 100  # a rise is about three graph nodes, and in each step more than a logged number
FASTER_FACTOR = 2  # times the rate that the latest regular snapshots have shown already

# The one budget of cost, which `agent/account.py` shares out: seconds at the start, and a share of the run.
CREDIT, ALLOWANCE = 2.4, 0.006  # the allowance keeps unleak's cost in a long run under 1%
PRIORITY_FACTOR = 3  # by which the credit shrinks from one priority to the next

# A loop that uses no framework is light if its steps are quick, and idle if they also allocate next to nothing.
LIGHT_SECONDS = 150e-6  # less than any step of training
IDLE_RATE = 400  # bytes per step: a small list that fills. It is well below the least rate of a finding

# In a child process, a loop that uses no framework gets snapshots only once its memory grows.
TRIAL_READINGS = 6  # that are made whatever the counting costs: enough to estimate growth
WAITING_SHARE = 1 / 4  # of the steps so far, between two later estimates
WAITING_NOISE = 8_000  # bytes, by which queues and unleak's own notes move the memory in use
LATE_BURST_GAP = 2  # so that its snapshots still fit into a dozen steps

# After a loop that has built up graphs, the next calls of backward are checked for whether they use them.
BACKWARD_CHECKS = 2  # of those that record a graph themselves, and again of those that do not

# While the tracer is closed.
FOLLOWED_THREADS = 200  # new threads that are traced beyond the budget once memory has grown, since each may be a step
LEAST_GROWTH = 256_000  # of the allocated bytes, beyond their peak. Less is the allocator's own doing
LEAST_RESIDENT_GROWTH = 16_000_000  # resident memory drifts by this much
REST_SHARE, LONGEST_REST = 1 / 3, 60.0  # between windows: a share of the run so far, or seconds. They never end
# Growth seems to have stopped after this long without a rise: seconds, a share of the time since the first window,
# and a multiple of how long it had been level at the last window, which may have been too brief to settle it.
LEVEL_SECONDS, LEVEL_SHARE, LEVEL_BACKOFF = 0.15, 0.1, 8
PAUSED_FACTOR = 4  # times the steps that the graphs show. Up to that, pauses explain why the time suggests more
DISTURBED_SECONDS = 0.5  # of a loop's time may be pauses and page faults, where its usual steps do not explain them

# Blaming a line by the allocated memory alone.
LINE_METER_SHARE = 0.003  # of the run, which reading it after each line may cost
LINE_SHARE = 0.6  # of the lasting allocations must be that line's
