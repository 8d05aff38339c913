"""What decides the verdict of `unleak native`. Whether one series grows is decided by `thresholds.series`."""

# The work: what lies between start-up and exit.
NEW_ADDRESSES_PER_SECOND = 1000  # a loop repeats itself, while start-up keeps reaching code that has not run before
FEWEST_NEW_ADDRESSES, MOST_NEW_ADDRESSES = 30, 200  # the same for one interval, however short or long
IMPORT_ALLOCATIONS = 100  # that last, in one interval. Fewer are an import of a module that is already loaded
IMPORT_PAUSE_SHARE = 0.5  # of the active stacks. With so many inside an import, a quiet stretch is no work
START_UP_PAUSE_SHARE = 1 / 3  # of the longest stretch of work. An earlier one that is shorter belongs to start-up
THREAD_SECONDS = 0.3  # of allocating, once Python has begun to exit, show that it waits for a thread that works
EXIT_FREES = 1.5  # for each allocation, in an interval that is clean-up
EXIT_IDLE_SHARE = 0.1  # of the usual allocations. An interval with fewer may be a pause within the clean-up
EXIT_PAUSE_SHARE = 0.1  # of the work. A longer pause is a plateau, and counts as work
LONGEST_EXIT_SHARE = 0.5  # of the run. A program that frees for longer does so as its work
STALL_MILLISECONDS = 60  # heaptrack's clock ticks every 10. A longer gap is a stop, such as ours, and no work
FEWEST_SECONDS = 0.5  # of work. In less, warm-up and a leak look alike

# What the recording misses.
CHILD_PRESENT_SHARE = 0.5  # of the run. A child that lives for less is an occasional helper
CHILD_CPU_FACTOR, CHILD_CPU_SECONDS = 3, 0.1  # children that use so many times the program's time, plus this, work
IDLE_ALLOCATIONS = 1  # per interval, in the second half. A program that makes fewer only waits for its children
RECORDED_SHARE = 0.9  # of the run. heaptrack's clock starts later than the program
UNFLUSHED_SECONDS = 4.0  # heaptrack's buffer takes this long to fill in an idle program, and a kill loses it
STACK_BYTES = 128  # the most that heaptrack keeps for each stack, inside the program

# One stack, or a few that are judged together.
FEWEST_CHANGES = 3  # warm-up and one jump make two
DROP_SHARE = 0.25  # of the gain. A last fall by more is the container being dropped
DROP_END_SHARE = 0.1  # of the work. What is dropped within this much of the end was not seen to stop growing
LATE_SHARE = 0.4  # of the growth: its last part, which is free of warm-up, shows how many allocations it gains
UNDECIDED_SHARE = 0.5  # of the work: an undecided series matters by what it gained in this last part
SLOWED_SHARE = 0.7  # of what the first half of the growth gained. A second half that gains less must be even
EVEN_SHARE = 0.8  # of the rate, for the low end of its interval. A curve or a random walk has a wider one
FALLING_SHARE = 0.1  # of the intervals. A stack that shrinks in more of them reuses its memory, as a queue does
SAME_RATE = (0.75, 1.33)  # a loss within these factors of a gain is the same memory changing hands
SAME_SUM_SHARE = 0.05  # stacks whose rates miss that of their sum by more take turns, and are judged as one
SAME_LENGTH_SHARE = 0.3  # of the growth, for which that loss must have lasted
FEWEST_SLOWING = 3  # stacks of one function that slow down, to outvote those that keep their pace by chance
FEWEST_ITEMS = 10  # allocations that a stack must gain, to hold items and not one buffer or a few

# Growth under a sawtooth or noise.
# Into how many the work is cut, each with its EVEN_SHARE. Fewer span longer teeth, but more often line up by chance.
PARTS = ((9, 0.8), (6, 0.93))
PART_INTERVALS = 3  # at least, or the least of a part is itself noise
MEAN_SWINGS = 0.5  # the means of a sawtooth creep by less, as its teeth slide through the parts
HIDDEN_SWINGS = 4  # a larger gain is not hidden, and the series as a whole decides

# A pool that is filling.
REPLACED_SHARE = 0.15  # of the blocks that had lived for a third of the growth, those that its last third frees
OLDEST_SHARE = 0.1  # of the growth: its start, of which a pool still has blocks and a backlog has none

# A table that doubles.
SAME_RESIZE_SHARE = 0.15  # of the time so far. Tables that fill side by side resize within this of each other
LEAST_RESIZE_FACTOR = 1.3  # libraries use 1.5 or 2, and equal lumps give 1
SAME_RESIZE_FACTOR = (0.8, 1.25)  # each resize is larger by the same factor, within these
LEAST_WAIT_FACTOR = 1.1  # a larger table takes longer to fill
LEVEL_WAIT_SHARE = 0.4  # of the wait for a resize, in which a table gains nothing at all
MOST_RESIZE_FACTOR = 4  # no library's is larger, so a larger one explains no longer wait
LATE_RESIZE = 1.15  # times the wait that is expected, for a program whose pace varies
TABLE_ITEMS = 50  # fewer allocations that are made close by are not its items
TABLE_ITEMS_SHARE = 0.425  # of the table's growth. Items that stopped sooner belong to something else
TABLE_CALLERS, ITEM_CALLERS = 2, 3  # of their innermost calls, a table and its items have one in common
NEARBY_LINES = 2  # a statement that makes an item and stores it may be wrapped over so many more

# How long growth must have lasted.
CERTAIN_SHARE, CERTAIN_SECONDS = 0.2, 30  # of the work: either makes it a leak, and not a last phase
LEAST_CERTAIN_SECONDS = 0.25  # however short the work: a dozen intervals
UNCERTAIN_SHARE = 0.08  # of the work. Anything briefer is a jump, such as a result that is put together at the end
LEVELLED_SHARE = 0.5  # of the work. Growth that stopped sooner is plain warm-up, and gets no note

# The least gain, in bytes, for each kind of finding.
LEAST_LEAK = 2_000  # a library's lazy set-up stays below it
LEAST_LEAKED_BLOCKS = 20  # so many more blocks are a leak, however small they are
LEAST_DATA = 32_000  # one buffer, or Python objects: either may be a log of the losses
LEAST_BUFFER_LEAK = 128_000  # one buffer that gains more is too large for such a log
LEAST_UNDECIDED = 64_000  # small caches are always filling. Less goes into the bound of a clean report
LEAST_LEVELLED = 1_000_000  # a smaller cache is not worth a note
LEAST_OUTSIDE_MALLOC = 8_000_000  # resident memory drifts by this much
FREED_SHARE = 0.5  # of the gain. If more goes at exit, and less stays, a container held it

# Copies of the program's memory.
COPY_SECONDS = 0.7  # the longest that the program is stopped for one
MOST_COPY_BYTES, COPY_ROOM_SHARE = 1 << 30, 0.1  # of the free memory and of the free disk
LARGE_MAPPING = 1 << 20
LEAST_COPY_GAP = 0.25
COPY_GAP_SHARE = 0.15  # of the work so far, so that the last copy is late enough to show a leak of the last fifth
NEW_STACKS_PER_SECOND = 2000  # more are start-up, or else a walk over random graphs
STARTING_GAP_SHARE = 0.3  # of the time so far, as long as that goes on
COPY_TIME_SHARE = 0.1  # of the run, for all of them
COPIES_KEPT = 4

# The search for holders. Following a pointer to the start of a block costs 1.
STACK_COST = 4  # a frame often merely uses what a static owns
DOUBTFUL_COST = 1000  # more than any path through a container
MOST_SAMPLED = 2000  # of a leak's blocks
MOST_UNREACHED, MOST_REFERRERS, MOST_MEMBERS = 20, 5000, 30  # the blocks, those above each, and those tried for a cycle
CERTAIN_CHAIN_SHARE = 0.7  # of the blocks. With fewer behind it, a chain is called uncertain

# Windows in which Python's lines are marked.
LEAST_WINDOW_GAP, WINDOW_GAP_SHARE = 0.25, 0.1  # seconds, and of the time so far
MARKS_PER_SECOND, MOST_MARKS = 3000, 30_000  # of the gap before the window
FEWEST_MARKED = 2  # lasting blocks, to name their line
