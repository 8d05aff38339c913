"""When growth that involves the skipped items of large containers is real."""

# Bytes per step that the allocator must confirm, when it shows under half of what the walk does. The allocator's
# noise in a short loop is a quarter of this.
LEAST_METERED_RATE = 4_000
MOST_CHANGED = 0.25  # of the containers at one path. If more are longer than the median, their lengths just vary
