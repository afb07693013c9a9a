"""Thresholds of the GPU schedule, and of the CUDA and OpenCL backends.

Nothing here has been timed on a real GPU. Each entry says what stands behind it:

    measured    timed on PoCL 3.1, on two cores of an AMD EPYC (Zen 5)
    compiled    the tests check what NVRTC and AMD's compiler make of the resulting kernels
    derived     follows from a published figure or rule
    unmeasured  an estimate that only a card can judge
    bound       limits memory, build time or latency, and is not meant to gain speed
"""

# Launches

# Multiplications in one launch. A bound on its time: a desktop's watchdog ends a kernel that runs for seconds, and a
# GPU of 40 GFLOP/s does this many in a fifth of one.
MAX_MULTIPLICATIONS_PER_LAUNCH = 1 << 32
# Steps in one launch, however little they compute. A bound, for the same watchdog.
MAX_STEPS_PER_LAUNCH = 4096
# Threads in a block. Derived: the most that some Radeons' drivers allow, and on NVIDIA the most that can each have
# 255 registers.
MAX_BLOCK_SIZE = 256
# Elements that a thread combines in one pass of a reduction outside a time loop. Unmeasured.
REDUCE_ELEMENTS_PER_THREAD = 32

# Matmuls outside a time loop

# Multiplications from which a BLAS library is worth the cost of calling it. Unmeasured.
BLAS_MIN_MULTIPLICATIONS = 1 << 22
# Without cuBLAS, the candidates are timed on square matrices of this side. The winner runs every matmul that has at
# least as many multiplications, and at least MATMUL_AUTOTUNE_MIN_SIDE rows and columns. Unmeasured.
MATMUL_AUTOTUNE_SIZE = 768
MATMUL_AUTOTUNE_MIN_SIDE = 128
# Elements of the inner dimension in a tile, and the same where shared memory is too small for that. Unmeasured.
MATMUL_TILE_DEPTHS = (16, 4)
# The same for a contraction on tensor cores, in words of 32 bits. Unmeasured.
TENSOR_TILE_WORDS = 16
# Split-K aims at this many blocks for each core, of at least so many elements of the inner dimension. Unmeasured.
SPLIT_K_BLOCKS_PER_CORE = 2
SPLIT_K_MIN_DEPTH = 128

# The cost model of time loops. It ranks the candidates, and decides alone under RNNX_TUNE=0.
# All are unmeasured. A few kernels that it picks were simulated (docs/how-it-works/gpu.md), which checks none of these.

# Cycles for a kernel launch, a grid barrier, one round of a stage's epilogue, and a load from global memory.
LAUNCH_CYCLES = 15_000
GRID_BARRIER_CYCLES = 2000
EPILOGUE_CYCLES = 500
GLOBAL_LATENCY_CYCLES = 300
# And for one from shared memory.
SHARED_LATENCY_CYCLES = 30
# What one core does in a cycle: multiply-adds, loads of an element, and 32-bit words of weights on tensor cores.
MULTIPLICATIONS_PER_CYCLE = 64
SHARED_LOADS_PER_CYCLE = 32
GLOBAL_LOADS_PER_CYCLE = 8
TENSOR_WORDS_PER_CYCLE = 32
# A thread's instructions that a barrier within its block is worth.
BLOCK_BARRIER_INSTRUCTIONS = 40
# Rows of the batch for which candidates are ranked.
TYPICAL_ROWS = 16
# In a nest: cycles for one operation of the program, and for adding one lane's total to a reduction.
NEST_NODE_CYCLES = 4
NEST_LANE_CYCLES = 8
# Blocks of a nest that one core runs at once without slowing any.
NEST_BLOCKS_PER_CORE = 4
# With a state in registers: the arithmetic instructions that a function such as exp, a shuffle, and a load or a store
# are worth; the cycles until a shuffle's result; and the warps that one core runs at once without slowing any.
FUNCTION_INSTRUCTIONS = 10
SHUFFLE_INSTRUCTIONS = 8
ACCESS_INSTRUCTIONS = 2
SHUFFLE_CYCLES = 30
WARPS_AT_FULL_SPEED = 8
# Rows of the batch for each of which the best register-resident layout is a candidate.
RESIDENT_PLANNED_ROWS = (TYPICAL_ROWS, 1, 4, 64, 256)

# A candidate is not timed if its estimated cycles are more than this many times the best. A bound on build time.
AUTOTUNE_MAX_SLOWDOWN = 8
# Without autotuning, a size of batch gets a kernel of its own if that should be so many times as fast. Likewise.
UNTUNED_MIN_GAIN = 1.5

# Registers in time loops, counted in elements for each thread. All are compiled: at these values the kernels that
# the tests build do not spill. Whether other values would be faster is unmeasured.

# Registers that are kept from the weights, for addresses, sums and operands.
WORKING_REGISTERS = 92
# The same on tensor cores, and what each tile of 16 columns adds for its sums and its prefetched weights.
TENSOR_WORKING_REGISTERS = 116
TENSOR_REGISTERS_PER_COLUMN_TILE = 12
# Registers that the register-resident strategy keeps from a step's values, for addresses and temporaries.
RESIDENT_WORKING_REGISTERS = 64
# Registers that a loop with nests keeps from its weights besides, and those that a batch of a nest's loads may take.
NEST_WORKING_REGISTERS = 16
NEST_BATCH_REGISTERS = 24
# Columns of a matmul for one thread, past which a strategy does not fit.
MAX_THREAD_COLUMNS = 8
# Registers for the next step's inputs, past which the block-persistent strategy does not fit. With nests, inputs
# past it are read from global memory instead.
MAX_PREFETCH_REGISTERS = 32
# One k-tile of the per-step strategy may take the registers divided by these: for its weights, for prefetching the
# left operand, and for the thread's whole part of the left operand, which a compiler may load at once.
K_TILE_WEIGHTS_DIVISOR = 8
K_TILE_PREFETCH_DIVISOR = 16
K_TILE_LEFT_DIVISOR = 2

# The shape of time loops' kernels. All are unmeasured.

# One k-tile of the left operand may take the shared memory divided by this. There are two at a time.
K_TILE_SHARED_DIVISOR = 4
# A small cell gets a small block, whose barriers are faster: a thread for so many weights, and at least a warp.
MIN_WEIGHTS_PER_THREAD = 16
MIN_LOOP_BLOCK_SIZE = 32
# Rows that a thread multiplies at once if all its weights are in registers. Few, so that it can skip dead rows.
THREAD_ROWS_WITH_REGISTER_WEIGHTS = 2
# Bytes of a left operand that a thread of the grid-persistent strategy loads before it waits for any.
LEFT_BYTES_IN_FLIGHT = 128
# Threads in a register-resident block. Its warps are independent, so small blocks spread them over more cores.
RESIDENT_BLOCK_SIZE = 128
# Elements of partial sums that each warp must save in a step, for a block to merge them at the cost of a barrier.
RESIDENT_MIN_MERGED_ELEMENTS = 32
# What that strategy takes at most: a state's elements in one thread, its axes, and a loop's states and stages. Bounds
# on the time to plan and to build.
RESIDENT_MAX_TILE = 64
RESIDENT_MAX_AXES = 4
RESIDENT_MAX_STATES = 16
RESIDENT_MAX_STAGES = 48
# Blocks for one row of a nest. It takes more than so many elements to be worth splitting.
NEST_MAX_PARTS = 4096
NEST_MIN_PART_ELEMENTS = 1024
# The numbers of them for which a nest is planned, where each call chooses how many there are.
NEST_LIKELY_PARTS = (1, 8)
# Elements of a nest whose loads a thread keeps in flight, and the operations of its program that this may unroll.
NEST_MAX_BATCH = 12
NEST_BATCH_OPERATIONS = 96
# Neighbouring threads that read neighbouring elements in a nest's reduction. Derived: 32 bytes are loaded at a time.
NEST_MIN_COALESCED_THREADS = 8
# Sizes of one loop with axes that get kernels of their own, before one serves all others. A bound on build time.
MAX_SPECIALISED_SIZES = 2

# Long sequences

# Bytes of intermediate values in one window of steps. A bound on memory. It is larger than a CPU's since no window
# would stay in a GPU's cache, and each one costs launches and loads the weights onto the chip again.
WINDOW_BYTES = 128 << 20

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
# Measured to cost nothing: 2,000 small operations take 49 ms with it and without.
OPENCL_QUEUE_DEPTH = 256
# Commands that one blocking call may wait for. A bound on the latency of Ctrl-C. Measured to cost 2% of those 49 ms.
OPENCL_COMMANDS_PER_WAIT = 4
# Seconds after which a wait polls instead of blocking, so that Ctrl-C can end it. Measured: always polling makes a
# training step of an LSTM 72% slower at 20 steps x 8 rows x 32 units, and 49% slower at 50 x 50 x 128.
OPENCL_LONG_WAIT_SECONDS = 0.2
# Queued multiplications past which a wait polls from its start. A bound on the latency of Ctrl-C.
OPENCL_LONG_WAIT_MULTIPLICATIONS = 1 << 33
# Rows that a step counts as in that bound, at least, since with fewer its time goes on loading weights. Unmeasured.
OPENCL_MIN_ROWS_PER_STEP = 8
# Seconds that an exiting process gives to work whose results nobody will read. A bound on the latency of Ctrl-C.
OPENCL_EXIT_WAIT_SECONDS = 0.5
# Bytes up to which an upload is copied on the host and queued, instead of waiting for the queue to drain. Measured on
# uploads between small kernels: queueing is 1.6 times as fast at 4 KiB, and 3 times as slow at 512 KiB and at 4 MiB.
# So PoCL would gain from a lower value. On a GPU, which idles while its queue is drained, it is unmeasured.
OPENCL_MAX_STAGED_BYTES = 1 << 20
# Bytes that the pool may hold beyond twice the peak in use, before it frees its spare buffers. Measured: with none,
# operations on arrays of changing sizes up to 1 MB are 63% slower.
OPENCL_POOL_SLACK_BYTES = 32 << 20

# A bound on memory. To know that an argument has not changed, a replay must hold it, so a larger one is always set.
OPENCL_MAX_HELD_ARGUMENT_BYTES = 16 << 10

# Replay on CUDA. Bounds on memory and on the time that is lost to capturing, none of them measured on a card.
CUDA_WORKSPACE_KEPT_BYTES = 64 << 20  # of a replay's memory that stays where it is, as a graph needs
CUDA_MAX_GRAPHS = 4  # of one run of launches, for different addresses; and that it may capture at first
CUDA_RUNS_PER_GRAPH = 64  # that earn one more capture
