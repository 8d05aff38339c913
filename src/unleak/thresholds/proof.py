"""When a proof holds."""

PROVED_SHARE = 0.8  # of the size that the walk found, which is an estimate for all but buffers
DISPROVED_SHARE, ALLOCATORS_SLACK = 0.5, 4_000  # less than that share, less the bytes that they keep at hand
OTHER_HOLDER_SHARE = 0.05  # of the memory, that a second holder must reach to be cut too
LATEST_STEP_SHARE = 0.1  # that the latest step's results must free to be worth a mention
HIDDEN_HOLDER_SHARE = 0.5  # that dropping a compiled object must free, for it to be the holder
