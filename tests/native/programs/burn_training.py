"""Trains the same small model with Burn, again and again. Usage: burn_training.py TRAININGS [PAUSE_SECONDS]"""

import random
import sys
import time

from fsrs_rs_python import DEFAULT_PARAMETERS, FSRS, FSRSItem, FSRSReview

random.seed(0)
items = []
for _ in range(40):
    reviews = [FSRSReview(3, 0)]
    for number in range(3):
        reviews.append(FSRSReview(random.choice((1, 3, 3, 3, 4)), 2**number))
        items.append(FSRSItem(reviews))

for _ in range(int(sys.argv[1])):
    parameters = FSRS(DEFAULT_PARAMETERS).compute_parameters(items)
    time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
print("trained" if parameters[4:] != FSRS(DEFAULT_PARAMETERS).compute_parameters(items[:1])[4:] else "not trained")
