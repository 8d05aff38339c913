"""How much `unleak attach` may take from a job, and how long it waits for one."""

# unleak promises to pause a process for under a second in all. Snapshots get this many seconds, and attaching the rest.
MOST_PAUSE = 0.6
ISOLATION_SECONDS = 0.008  # charged to each snapshot, for the time in which it closes the program's files
SAVED_SHARE = 0.5  # of `MOST_PAUSE` is reserved for snapshots after memory has grown
LEAST_ROOM_SHARE = 1 / 8  # no snapshot is taken when free memory is below this share of the process's size

ENTRY_SECONDS = 10.0  # how long to wait for the main thread to reach a point where it can run Python code
RETRY_SECONDS = 2.0  # how often it is asked during that time
ASLEEP_SECONDS = 0.3  # a thread that sleeps this long is idle. One that waits for the GIL or malloc wakes more often
LEAST_AGE = 2.0  # seconds. A younger child may still be starting Python, or be about to `exec`

# Either of these rules out `clean`.
BUSY_SHARE = 0.1  # a thread without steps that ran for this share of the time. One that only waits runs far less
LARGE_CHILD_SHARE = 0.25  # an unwatched child above this share of the largest process. Helper processes are smaller

SETTLING_SECONDS = 2.0  # how long to keep watching once a leak is certain, for its proof and for the other processes
# How long to wait for work that competes with the job for the GIL or the CPU: loading the agent, listing the largest
# holders, and walking the last snapshots.
ANSWER_SECONDS = 60.0
HURRIED_SECONDS = 5.0  # how long to wait for all that is left after Ctrl-C
