"""How much `unleak attach` may take from a job, and how long it waits for one."""

MOST_PAUSE = 0.6  # seconds, for all the snapshots of a process. The rest of its second is for getting in
ISOLATION_SECONDS = 0.008  # of each, in which the copy lets go of the program's files
SAVED_SHARE = 0.5  # of that time is kept for when memory has grown
LEAST_ROOM_SHARE = 1 / 8  # of its size. With less free memory not even one copy is made

ENTRY_SECONDS = 10.0  # for the main thread to come to a point where it can run Python code
RETRY_SECONDS = 2.0  # after which it is asked again
LOADING_SECONDS = 30.0  # for the agent to start, in a thread that shares the GIL with the job's
ASLEEP_SECONDS = 0.3  # without waking. A thread that waits for the GIL or for malloc wakes far more often
LEAST_AGE = 2.0  # seconds, of a child. A younger one may still be starting Python, or be about to `exec`

BUSY_SHARE = 0.1  # of the time, for a thread without steps to forbid `clean`. One that only waits takes far less
LARGE_CHILD_SHARE = 0.25  # of the largest process, for a child that was not entered to forbid it. Helpers are smaller

SETTLING_SECONDS = 2.0  # after a leak is certain, for its proof and for the other processes
REQUEST_SECONDS, JUDGING_SECONDS = 60.0, 20.0  # after the watching: for the list of holders, and the last snapshots
HURRIED_SECONDS = 5.0  # for both, after Ctrl-C
