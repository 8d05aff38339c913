"""How long the trial runs of `unleak fix` last, and what an edit must achieve."""

# How long the first run may go on once its leak is certain. If it ends by then, every trial runs to the end too.
PATIENCE_SECONDS = 20.0
FEWEST_STEPS = 40  # of a trial that is stopped early. That gives enough snapshots to show that memory is flat
STEPS_FACTOR = 4  # lengthens such trials while they are too short to show the leak, as when it comes once per epoch
PEAK_TRIAL_STEPS = 20  # `--peak` compares the results over this many steps
# A trial has hung once it has taken these seconds plus this many times as long as the run before the edit.
LEAST_TRIAL_SECONDS, SLOWEST_FACTOR = 60.0, 10
MOST_EDITS = 8  # each edit costs a run, so this limits both the alternatives for a leak and the lines in one patch
LEAST_SAVING = 0.25  # of the leak's rate. The rest may be the values themselves, which the program means to keep
