"""The thresholds of a coalesced transfer.

No GPU has confirmed them. They rest on host costs alone, and `python -m benchmarks` sweeps the
first two where there is a GPU.
"""

# A larger tensor is copied by itself: packing it would cost more than the call it saves.
SMALL_BYTES = 64 << 10
# With fewer small tensors than this, packing does not repay its fixed cost.
MIN_TENSORS = 8
# Data staged in pinned memory at one time. Torch rounds each buffer up to a power of two, so a
# call locks less than twice this.
STAGING_BYTES = 32 << 20
