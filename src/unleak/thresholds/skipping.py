"""When a growth belongs to the items that a walk has skipped, and when it is only apparent."""

HELD_SHARE = 0.5  # of a growth that skipped items must hold, to count as its holder

# Shares of a growth's rate that the meters show too. Sizes of small objects are estimates, so neither is 1.
SURE_SHARE = 0.8  # below it, the rate of what skipped items hold is taken from the meters
DOUBTFUL_SHARE = 0.5  # below it, any growth is checked by a full walk
LEAST_METERED_RATE = 4_000  # bytes per step of a doubtful growth. The meters' noise is a quarter of it in a short loop

# Growth that only the meters show is matched with objects by their size.
LEAST_FIT = 0.7  # of the gain that was measured
MOST_FIT = 1.5  # times what all of the loop's steps would have gained at that rate
MOST_CHANGED = 0.25  # of the containers at one path. If more are longer than the median, their lengths just vary
