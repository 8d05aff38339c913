"""How long unleak waits for a job that it has asked to stop."""

QUIET_SECONDS = 10.0  # a job that writes no file for this long gets the next, stronger signal
BUSY_SECONDS = 60.0  # the same while a file is half written or a step is running, which can both be silent for long
LONGEST_CLEANUP_SECONDS = 900.0  # after this, writing earns no more time, or a job that only logs would never end
