"""When the agent looks: at which steps it takes snapshots, and how closely it follows the program in between.

The costs are counted in events, not read from a clock, so a busy machine gets the same snapshots as an idle one.
"""

# The steps of a loop at which snapshots are taken.
FIRST_STEP = 2  # the first one is warm-up
BURST_GAP, BURST_SNAPSHOTS = 3, 4  # growth needs three rises, and these fit into a loop of a dozen steps
BURST_STEPS = FIRST_STEP + BURST_GAP * (BURST_SNAPSHOTS - 1)
FEWEST_STEPS = BURST_STEPS + 1  # a shorter loop gets no verdict, unless its steps are long
FEWEST_CALLS = 3  # of a function by one line, before its calls count as steps
OUTER_BURST_SNAPSHOTS = 5  # a loop around another gets one at each of its first steps
SLOW_SECONDS = 0.25  # and so does a loop whose steps take this long
LATER_STEPS = (8, 11, 20, 32, 46, 67)  # the gaps differ, so that no sawtooth is always seen in the same phase
BACKOFF, LIGHT_BACKOFF = 2, 5  # after those. A light loop has so many steps that doubling would be too dense
LOADING_SNAPSHOTS = 2  # in a later burst of a light loop that is known to grow: enough for a counted rate
UNDECIDED_SHARE = 1 / 8  # of the steps so far, between snapshots while some series is undecided
OWN_PASSES = 2  # of an inner loop, after which the loop around it sets the pace
LONG_LOOP_SNAPSHOTS = 3  # one more, at its end, is then enough for a verdict
TURN_SECONDS = 1.0  # for which those steps wait while another thread takes a snapshot, or many would pass unseen
CLOSING_STEPS = 2  # since the last snapshot. With fewer, one at the end would tell nothing new

# Between those steps the meter is read, and a change in its course gets a snapshot of its own.
READINGS_PER_DOUBLING = 64  # of the steps
METER_SHARE = 0.2  # of the time between two readings, above which they cost too much
RISE_READINGS = 3  # in a row must lie above the latest snapshots' levels
RISE_BYTES, RISE_RATE = 2_000, 100  # by about three graph nodes, and for each step by more than a logged number
FASTER_FACTOR = 2  # times the rate that the latest three that were due have shown already
MOST_EXTRA = 4  # snapshots between two that are due: enough to show a new rise
LEVELLED_SHARE = 1 / 8  # of the steps so far, without a new peak, after which a rise seems to have stopped
ALERT_STEPS = 24  # at each of which the meter is read, once the background thread has seen it jump

# Seconds that one nest may cost, beyond the allowance.
ALLOWANCE = 0.006  # of the program's time, which keeps unleak's cost in a long run under 1%
COSTLY_SECONDS = 0.8  # of windows, after which snapshots go without one
UNBEARABLE_SECONDS = 2.5  # of one window, which then closes wherever it is
LIGHT_CREDIT, COUNTING_CREDIT = 0.1, 0.25  # of counting steps, before and after the nest has had a snapshot
OUTER_CREDIT = 2.5  # the same, while a loop around the steps has yet to finish its burst

# A loop that uses no framework is light if its steps are quick, and idle if they also allocate next to nothing.
LIGHT_SECONDS = 150e-6  # less than any step of training
IDLE_RATE = 400  # bytes per step: a small list that fills. It is well below the least rate of a finding

# In a child process, a loop that uses no framework gets snapshots only once its meter grows.
TRIAL_READINGS = 6  # that are made whatever the counting costs: enough for the estimator
WAITING_CREDIT = 0.01  # seconds of counting after those. Workers are many, and the meter will tell of any growth
WAITING_SHARE = 1 / 4  # of the steps so far, between two later estimates
WAITING_NOISE = 8_000  # bytes, by which queues and unleak's own notes move the meter
LATE_BURST_GAP = 2  # so that its snapshots still fit into a dozen steps

# After a loop that has built up graphs, the next calls of backward are asked whether they use them.
BACKWARD_CHECKS = 2  # of those that record a graph themselves, and again of those that do not

# While nothing is followed.
NEW_LOOP_CREDIT, GROWTH_CREDIT = 3.0, 1.0  # seconds beyond the allowance. Loops that set things up come first
THREAD_CREDIT = 4.0  # seconds, after which new threads start untraced: a server may start thousands
FOLLOWED_THREADS = 200  # that are traced all the same once memory has grown, since each may be a step
LEAST_GROWTH = 256_000  # of the allocated bytes, beyond their peak. Less is the allocator's own doing
LEAST_RESIDENT_GROWTH = 16_000_000  # resident memory drifts by this much
REST_SHARE, LONGEST_REST = 1 / 3, 60.0  # of the run so far, or seconds: windows thin out, but never end
# Growth seems to have stopped after this long without a rise: seconds, a share of the time since the first window,
# and a multiple of how long it had been level at the last look, which may have been too brief to settle it.
LEVEL_SECONDS, LEVEL_SHARE, LEVEL_BACKOFF = 0.15, 0.1, 8

# What reading the meter at each line may cost: seconds, and a share of the run.
LINE_METER_CREDIT, LINE_METER_SHARE = 0.02, 0.003

PAUSED_FACTOR = 4  # times the steps that the graphs show. Up to that, pauses explain why the time suggests more
DISTURBED_SECONDS = 0.5  # of a nest's time may be pauses and page faults, where its usual steps do not explain them

LINE_SHARE = 0.6  # of the rises that last, for a line to be blamed by the meter alone
