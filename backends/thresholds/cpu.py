"""Thresholds of the CPU schedule, and of the `cpu` backend.

A figure such as "1.35x" is the time without the threshold over the time with it: the median of interleaved runs on the
`cpu` backend, on two virtual cores of an AMD EPYC (Zen 5, 1 MiB of L2 each, 32 MiB of L3). It shows that the threshold
is needed, not that its value is the best. An LSTM is steps x batch x hidden, in inference, and a matmul is m x k x n.
A MAC is a multiply-accumulate.
"""

# Waking other cores

# MACs, and elements of pointwise work, that pay for one more of the `cpu` backend's workers.
WAKE_MACS = 1 << 16  # always waking: 1.09x on replayed matmuls of 24 x 32 x 32
WAKE_ELEMENTS = 1 << 13  # always waking: 1.27x on replayed additions of 8 x 64
# The same through an OpenCL driver. On PoCL with two cores they gain nothing, since the launch itself costs more.
# They keep a small launch from waking every core of a large machine, which is unmeasured.
DRIVER_WAKE_MACS = 1 << 21
DRIVER_WAKE_ELEMENTS = 1 << 16
# Nanoseconds for which an idle worker spins before it sleeps: longer than Python takes between two launches.
WORKER_SPIN_NANOSECONDS = 500_000  # never spinning: 1.17x on single steps of three LSTM layers of 256
# A launch on another library's OpenMP threads that loses this many nanoseconds shows that the cores are crowded. The
# workers then take over, for OPENMP_BACKOFF times the loss. A bound on the time lost beside other programs; unmeasured.
OPENMP_LATE_NANOSECONDS = 1_000_000
OPENMP_BACKOFF = 50

# Teams of threads in a time loop

# Bytes of weights for each thread of a team. Teams for any weights: 1.35x on an LSTM of 1000 x 1 x 32. No teams: 2.3x
# on one of 200 x 1 x 256. A cell with axes needs as much for each stage, if every core has a row: teams were 1.04x to
# 1.16x on Zen 3, in training steps of attention decoders and a graph GRU with 10 to 15 stages and up to 1.3 MiB.
MIN_THREAD_WEIGHT_BYTES = 64 << 10
# MACs of a step for each thread that splits a row's pointwise work, where the team needs no barrier. Always splitting:
# 1.13x on a minGRU of 2000 x 1 x 32.
MIN_THREAD_MACS = 6_400
# The same for each barrier, where it does. Two threads are as fast as one on a ConvLSTM with 64,000 each, and on a
# delta rule of one head with 160,000. They are 1.35x on a ConvLSTM with 190,000, and 0.65x with 16,000.
MIN_THREAD_MACS_PER_BARRIER = 160_000
# MACs of a step from which a loop is partitioned even if that takes partial sums, or loops before and after it. On the
# backward loop of Mamba with one row, two threads are 0.59x at 54,000, 1.23x at 239,000 and 1.73x at 1,437,000.
MIN_PARTIAL_SUM_MACS = 200_000
# Steps from which a loop gets a second kernel, partitioned by heads or channels. A bound on build time.
MIN_PARTITIONED_STEPS = 8
# Times as many threads as a partitioned loop can use, above which a team with barriers takes its place. Unmeasured.
BARRIER_TEAM_MIN_FACTOR = 2
# Factor by which a nest's second form must lighten the busiest thread. A bound on build time, and a margin for less
# unrolling and for data that move between caches. Unmeasured.
EVEN_NEST_MIN_GAIN = 1.5
# MACs that a unit's epilogue is counted as.
EPILOGUE_MACS = 100  # counted as 1: 1.16x on a minGRU of 1000 x 1 x 1024
# Rows from which a core no longer waits for weights that come from its L2, from a fast L3, or from memory.
COMPUTE_BOUND_ROWS_L2 = 3  # at 1: 1.37x on an LSTM of 200 x 2 x 208, and 1.47x on a matmul of 1 x 256 x 256
COMPUTE_BOUND_ROWS_L3 = 10  # at 3: 1.65x on an LSTM of 50 x 6 x 768; at 48: 1.15x on one of 50 x 64 x 256
COMPUTE_BOUND_ROWS_MEMORY = 48  # at 3: 1.7x on an LSTM of 10 x 16 x 1536
# The fraction of L2 that a thread's weights may fill, and still count as staying there.
WEIGHT_CACHE_FRACTION = 0.75  # at 1: 1.15x to 1.2x on an LSTM of 100 x 16 x 240
# Rows whose matmuls run before their epilogue, which then finds the results in the cache.
BLOCK_ROWS = 96  # all rows at once: 1.14x on an LSTM of 4 x 4096 x 128

# Cache blocking of matmuls

# Words of the inner dimension in a block, BLIS's KC. It also bounds the scratch memory.
BLOCK_DEPTH = 256  # at 4096: 1.07x on 96 x 16384 x 512
# Words of the inner dimension that one task packs.
PACK_DEPTH = 64  # all at once: 1.1x on 4 x 2048 x 2048, packing included
# The fraction of L2 for a task's block of the right operand.
BLOCK_CACHE_FRACTION = 0.5  # no blocks: 1.1x to 1.25x on 512 x 512 x 8192
# The same where L3 is slow, as Intel's is, and an evicted line costs more. Unmeasured there; on Zen 5 both are alike.
BLOCK_CACHE_FRACTION_SLOW_L3 = 0.25
# Rows of the result in a task, BLIS's MC.
MAX_TASK_ROWS = 480  # no bound: 1.25x on 32768 x 1024 x 64
# With at most so many rows, and at least so many panels for each core, the cores split only the columns.
MAX_ROWS_SPLIT_BY_COLUMNS = 48  # always splitting rows: 1.37x on 24 x 1024 x 4096
MIN_PANELS_PER_CORE = 4  # at 1: from 0.95x to 1.18x on 48 x 2048 x 192, in two runs

# The cost model that picks which operand of a contraction is read in vectors. Not timed one by one.

# Rows of the batch that it assumes for a core.
CONTRACTION_TYPICAL_BATCH = 4
# Vectors that a tile counts as at least: with one, it waits for its loads and for its own last addition.
MIN_BUSY_TILE_VECTORS = 1.5
# Moves of a vector that transposing one costs.
TRANSPOSE_MOVES = 4

# Loop nests

# Vectors by which the innermost loop is unrolled.
MAX_UNROLLED_VECTORS = 4  # no unrolling: 1.10x on a training step of the gated delta rule, with 4 heads of 64
# Operations in all the unrolled copies of a program. A bound on code size, and so on build time.
MAX_UNROLLED_OPERATIONS = 96
# Operations up to which a reduction is tiled in registers, as a matmul. No tiles: 1.22x on 16 heads of 64 times a
# shared matrix. A longer program gains nothing by its four copies, so this is a bound on code size too.
MAX_TILED_OPERATIONS = 5
# The cost model that picks the axis to vectorise, in loads of a vector: of reducing a vector's lanes to one number, and
# of gathering one lane.
LANE_REDUCTION_LOADS = 8  # free: 1.55x on the row sums of a 32 x 32 outer product's tanh
GATHER_LOADS_PER_LANE = 2  # no dearer than a load: 2.7x on a training step of a CRF with 45 tags

# Single operations

# Neighbouring elements in a pointwise task.
POINTWISE_SPAN = 4096  # whole rows: 1.57x on tanh of 2^20 elements
# Elements that a task reduces in one pass, along a dense axis and along another. They also bound rounding error.
REDUCE_SPAN_DENSE = 8192  # one pass: 1.6x on a sum of 2^22 elements
REDUCE_SPAN_STRIDED = 64  # at 8192: 1.85x on the column sums of 4096 x 1024
# Elements from which a transposed operand is first copied by a kernel of its own. For x + x.T, always: 2.0x at 16 x 16.
# Never: 1.39x at 512 x 512.
MIN_TRANSPOSE_ELEMENTS = 1 << 14
# Columns in a task of that kernel.
TRANSPOSE_SPAN = 64  # whole rows: 1.54x on 65536 x 16, but 0.8x on 2048 x 2048
# Bytes up to which an upload goes through `tobytes` instead of a NumPy view. For `rnnx.tensor`, never: 1.07x on 256
# bytes. Always: 1.57x on 1 MiB.
MAX_BYTES_COPIED_DIRECTLY = 4096

# Bounds on the latency of Ctrl-C, which Python sees only between calls

# MACs for each core in one launch: a fraction of a second.
MAX_LAUNCH_MACS = 1 << 32
# Rows that a step counts as at least, since one of fewer takes as long where its weights come from memory.
MIN_LAUNCH_STEP_ROWS = 16
# Seconds of recorded launches that a replay runs in one call of C.
MAX_REPLAY_CALL_SECONDS = 0.2

# Bounds on memory

# Bytes that the pool may hold beyond twice the peak in use, before it frees its idle blocks.
POOL_SPARE_BYTES = 32 << 20
# Bytes of intermediate values in one window of a long sequence. No windows: 0.82x on an LSTM of 4000 x 24 x 192.
WINDOW_BYTES = 8 << 20
