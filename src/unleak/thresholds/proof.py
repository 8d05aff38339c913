"""When a measurement confirms what the walk estimated, and who counts as holding the memory."""

# The walk's sizes are estimates for everything but buffers, so a measurement of this share of them confirms them.
PROVED_SHARE = 0.8
OTHER_HOLDER_SHARE = 0.05  # of the leaked memory. A second variable that reaches less is not worth naming
