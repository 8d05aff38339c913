"""How long a job that has been asked to stop is waited for."""

QUIET_SECONDS = 10.0  # in which it writes nothing. It then gets the next signal
BUSY_SECONDS = 60.0  # the same, while a file is half written or a step is under way. Either can be silent for long
LONGEST_CLEANUP_SECONDS = 900.0  # after which writing no longer counts, since a job that only logs would never end
