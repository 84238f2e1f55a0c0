"""The columns of ``Requests.tallies``, which has a row of running totals for each environment."""

COMMON_STEPS = 0  # that all environments of a worker took together. It is kept in the row of the first.
STEPS = 1  # to be added to those
EPISODES = 2
COUNTED_AT = 3  # the latest request to end an episode or to be no real step. A successor may serve it again.
TIMED_STEPS = 4
STEP_SECONDS = 5
RESETS = 6
RESET_SECONDS = 7
COLUMNS = 8
