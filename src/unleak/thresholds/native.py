"""What decides the verdict of `unleak native`. Whether one series grows is decided by `thresholds.series`.

The work is the part of a run between start-up and exit. A run is cut into at most 600 intervals of equal length.
"""

# Finding the work.
NEW_ADDRESSES_PER_SECOND = 1500  # a loop repeats itself, while start-up keeps reaching code that has not run before
MOST_NEW_ADDRESSES = 200  # in one interval of work, however long the intervals are
IMPORT_ALLOCATIONS = 100  # blocks gained in one interval. With fewer, the imported module was already loaded
IMPORT_PAUSE_SHARE = 0.5  # of the stacks that change. With so many inside an import, a quiet stretch is start-up
START_UP_PAUSE_SHARE = 1 / 3  # of the longest stretch of work. An earlier stretch that is shorter is start-up
EXIT_FREES = 1.5  # frees per allocation that make an interval clean-up
EXIT_IDLE_SHARE = 0.1  # of the usual allocations. An interval with fewer may be a pause within the clean-up
LONGEST_EXIT_SHARE = 0.5  # of the run. If a program frees for longer, that is its work
STALL_MILLISECONDS = 60  # heaptrack's clock ticks every 10. After a longer gap the program must have been stopped
FEWEST_SECONDS = 0.5  # of work. In less time, warm-up and a leak look alike

# Noticing what the recording misses.
CHILD_CPU_FACTOR = 3  # times the program's own CPU time. Children that use more are doing its work
IDLE_ALLOCATIONS = 1  # per interval, late in the run. A program that makes fewer only waits for its children
UNFLUSHED_SECONDS = 4.0  # heaptrack's buffer takes this long to fill in an idle program, and a kill loses it
STACK_BYTES = 128  # the most that heaptrack keeps for each call stack, inside the program

# The growth of one call stack, or of a few that are judged by their sum.
DROP_SHARE = 0.25  # of the gain. A final fall by more is the container being destroyed
LATE_SHARE = 0.5  # the last part of a run or of a period of growth, which is taken to be free of warm-up
SAME_RATE = 0.7  # two rates are alike if the lower is at least this share of the higher
EVEN_SHARE = 0.8  # of the rate, for the low end of its confidence interval. A curve or a random walk has a wider one
FALLING_SHARE = 0.1  # of the intervals. A stack that shrinks in more of them reuses its memory, as a queue does
SAME_LENGTH_SHARE = 0.3  # of a period of growth. A loss elsewhere must last that long to explain it
FEWEST_SLOWING = 3  # stacks of one function that must slow down, to outvote those that keep their pace by chance
FEWEST_ITEMS = 20  # so many blocks are items that pile up, however small they are. Fewer may be a few buffers

# Growth under a sawtooth or noise.
# The numbers of parts to cut the work into, each with its own EVEN_SHARE. Fewer parts more often line up by chance.
PARTS = ((9, 0.8), (6, 0.93))

# A pool that is filling.
REPLACED_SHARE = 0.15  # of its old blocks, those that it frees in the last third of its growth

# A table that doubles.
LEAST_RESIZE_FACTOR = 1.3  # libraries use 1.5 or 2, and growth in equal lumps gives 1
LATE_RESIZE = 1.15  # times the expected wait makes a resize overdue, since a program's pace varies
NEARBY_CALLS = 2  # a table and its items have one of their innermost calls in common

# How long growth must have lasted.
CERTAIN_SHARE, CERTAIN_SECONDS = 0.2, 30  # of the work: either makes it a leak, and not just a last phase
UNCERTAIN_SHARE = 0.08  # of the work. Anything briefer is a jump, such as a result that is put together at the end

# The least gain, in bytes, for each kind of finding.
LEAST_LEAK = 2_000  # a library's lazy set-up stays below it
LEAST_DATA = 32_000  # for one buffer, or for Python objects: either may be a log of the losses
LEAST_BUFFER_LEAK = 128_000  # one buffer that gains more is too large for such a log
LEAST_UNDECIDED = 64_000  # small caches are always filling. Less only raises the bound of a clean report
LEAST_LEVELLED = 1_000_000  # a smaller cache is not worth a note
LEAST_OUTSIDE_MALLOC = 8_000_000  # resident memory drifts by this much
FREED_SHARE = 0.5  # of the gain. If more is freed at exit, and less stays, a container held it

# Copies of the program's memory.
COPY_SECONDS = 0.7  # the longest that the program is paused for one
COPY_ROOM_SHARE = 0.1  # of the free memory and of the free disk space, for one
COPY_TIME_SHARE = 0.1  # of the run, for all of them
COPIES_KEPT = 4
LARGE_MAPPING = 1 << 20  # a larger anonymous mapping is probably an array of numbers, and is copied last
NEW_STACKS_PER_SECOND = 2000  # a program that makes more is starting up, or walks random graphs

# The search for holders. Following a pointer to the start of a block costs 1.
STACK_COST = 4  # a function often merely uses what a static variable owns
DOUBTFUL_COST = 1000  # more than any path through a container
MOST_BLOCKS = 5000  # that one search looks at: a sample of a leak's blocks, or the blocks that lead to one of them
MOST_CYCLE_SEARCHES = 30  # the blocks from which a search for a cycle starts
CERTAIN_CHAIN_SHARE = 0.7  # of the blocks. A chain that leads to fewer is called uncertain

# Windows in which Python's lines are marked.
LEAST_WINDOW_GAP, WINDOW_GAP_SHARE = 0.25, 0.1  # seconds, and of the time so far
MARKS_PER_SECOND, MOST_MARKS = 3000, 30_000  # of the gap before the window
FEWEST_MARKED = 2  # lasting blocks, to name their line
