"""How long `unleak peak` measures, what it may spend, and what it reports."""

WARM_UP_STEPS = 2  # the first creates the optimizer's state, and the second is the first to run with it
MEASURED_STEPS = 2  # so that the second shows when the first one's leftovers are freed
PATIENCE_SECONDS = 20.0  # to wait for an optimizer step, after measuring a loop that has none

LINES_PER_READING = 20_000  # after which the allocator's log is read, so that it stays small
MOST_MARKS = 200_000  # lines recorded in one step. After that, only calls of the framework are
CENSUSES_PER_LINE = 16  # in one step
CENSUS_SECONDS = 120.0  # for all the censuses of one measurement
LARGE_CONTAINER = 2_000  # items. A census skips a larger one if it finds no array in as many objects of a sample
PROBED_ITEMS = 40  # that the sample starts from

LEAST_SHARE = 0.01  # of the peak, for a finding or a remark
MOST_LISTED = 8  # entries in any list of the report: findings, modules or variables
TIMELINE_POINTS = 400  # in the chart of one step
SAVING_TOLERANCE = 0.5  # of the promised saving, which `unleak fix --peak` must see at least
