"""How long the trials of `unleak fix` run, and what an edit must achieve."""

PATIENCE_SECONDS = 20.0  # after its leak is certain. A program that ends within this is tried to its end
FEWEST_STEPS = 40  # of a longer one's trials. They give the estimator enough snapshots to show that memory is flat
STEPS_FACTOR = 4  # if those are too few for the leak, as when it is one of each epoch
PEAK_TRIAL_STEPS = 20  # over which `--peak` compares the results
LEAST_TRIAL_SECONDS, SLOWEST_FACTOR = 60.0, 10  # times the run before. A trial is given both together
MOST_CANDIDATES = 8  # for one leak
LEAST_SAVING = 0.25  # of the leak's rate. The rest may be the values themselves, which the program means to keep
MOST_HOLDERS = 4  # of one leak, where each shows only once the one before has been edited
