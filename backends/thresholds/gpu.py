"""Thresholds of the GPU schedule, and of the CUDA and OpenCL backends.

Nothing here has been timed on a real GPU. Each entry says what stands behind it:

    measured    timed on PoCL 3.1, on two cores of an AMD EPYC (Zen 5)
    compiled    the tests check what NVRTC and AMD's compiler make of the resulting kernels
    derived     follows from a published figure or rule
    unmeasured  an estimate that only a card can judge
    bound       limits memory, build time or latency, and is not meant to gain speed
"""

# CUDA

# Bytes of pinned memory that uploads in flight may hold, past which the host waits. A bound on memory.
CUDA_MAX_STAGED_BYTES = 256 << 20
# Bytes in one pinned staging buffer. A bound on memory: CuPy's pinned pool then holds few sizes, and no huge one.
CUDA_STAGING_BUFFER_BYTES = 16 << 20
# Seconds that an exiting process waits for the card. A bound on the latency of Ctrl-C.
CUDA_EXIT_WAIT_SECONDS = 1.0

# Steps. cuDNN's algorithms are timed at the longest of these that a sequence reaches. A bound on autotuning time.
CUDNN_TIMED_LENGTHS = (1, 8, 64)
# Hidden units up to which PERSIST_STATIC_SMALL_H is tried first, by (whether the cell has gates, whether it trains).
# Derived: PyTorch's limits. Training takes that of its backward pass, since both passes share one algorithm here.
CUDNN_MAX_SMALL_UNITS = {(True, True): 128, (True, False): 192, (False, True): 256, (False, False): 384}

# OpenCL

# Commands in flight, past which the host waits for the older half. A bound on the memory that queued commands hold.
OPENCL_QUEUE_DEPTH = 256
# Commands that one blocking call may wait for. A bound on the latency of Ctrl-C.
OPENCL_COMMANDS_PER_WAIT = 4
# Seconds after which a wait polls instead of blocking. A bound on the latency of Ctrl-C.
OPENCL_LONG_WAIT_SECONDS = 0.2
# Queued multiplications past which a wait polls from its start. A bound on the latency of Ctrl-C.
OPENCL_LONG_WAIT_MULTIPLICATIONS = 1 << 33
# Rows that a step counts as in that estimate, at least: with fewer it is bound by loading its weights.
OPENCL_MIN_ROWS_PER_STEP = 8
# Seconds that an exiting process gives to work whose results nobody will read. A bound on the latency of Ctrl-C.
OPENCL_EXIT_WAIT_SECONDS = 0.5
# Bytes up to which an upload is copied on the host and queued, instead of waiting for the queue to drain.
OPENCL_MAX_STAGED_BYTES = 1 << 20
# Bytes that the pool may hold beyond twice the peak in use, before it frees its spare buffers. A bound on memory.
OPENCL_POOL_SLACK_BYTES = 32 << 20
