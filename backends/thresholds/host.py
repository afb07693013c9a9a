"""Thresholds that hold on every device: of operations, replay and the engine."""

# Eager operations. The times are of a forward and a backward pass on `cpu`, with two cores of an AMD EPYC (Zen 5).
# None was measured on a GPU. Conv1d(inputs, outputs, kernel) runs on batch x steps.

# Ids for each row of an embedding, from which a matmul after it is done on the table, and then looked up. With 128 to
# 1,024 features: at 4, 11.9 ms, not 28.2; at 1/4 it would take 18.7 ms, not 5.0. At 2 it would still gain, 6.3, not
# 8.9.
LOOKUP_MIN_REPEATS = 4

# A convolution's weight gradient is a split-K matmul of at most so many splits. Conv1d(8, 8, 3) on 64 x 4,000 takes
# 11.9 ms, not 14.0.
CONV_MAX_SPLITS = 64
# Elements of the weight, up to which it is split. Conv1d(512, 512, 3) on 64 x 70 would take 122 ms, not 95.
CONV_SPLIT_K_MAX_RESULT = 1 << 14
# Output positions of the whole batch, above which it is split. Conv1d(32, 32, 5) on 32 x 16 would take 0.60 ms, not
# 0.55.
CONV_SPLIT_K_MIN_INNER = 1 << 12

# A convolution that meets all of the next three copies its windows out (im2col), and transposes nothing.
# Conv2d(1, 32, 3) on 16 x 64 x 64 then takes 3.3 ms, not 4.5.
# Input channels. Conv1d(32, 64, 3) on 32 x 500 would take 6.0 ms, not 4.3.
IM2COL_MAX_CHANNELS = 4
# Elements of a window for each output channel. Conv1d(1, 16, 251) on 8 x 8,000 would take 18.3 ms, not 9.4.
IM2COL_MAX_WINDOW_PER_OUTPUT = 2
# Output positions of one row, which are the matmul's columns. Conv1d(3, 64, 3) on 1,024 x 8 would take 3.0 ms, not 1.1.
IM2COL_MIN_POSITIONS = 64

# Windows that an implicit GEMM may compute and drop, for each that it keeps. With more, the windows are copied out.
# Conv1d(64, 64, 9): never to copy takes 2.9 ms, not 1.0 on 512 x 10, and always to copy 8.7 ms, not 7.6 on 16 x 500.
CONV_MAX_DROPPED_SHARE = 0.5

# Bounds on memory.
CONV_MAX_WINDOW_ELEMENTS = 1 << 27  # in all the windows of one matmul, which a library may need copied out
CLIP_MAX_JOINED_ELEMENTS = 1 << 22  # of gradients whose squares are joined for one reduction
MPI_MAX_MESSAGE_ELEMENTS = 1 << 24  # of the tensors that are joined into one message, unless one alone has more
MAX_POINTWISE_PLANS = 4096  # cached combinations of an operation and its operands' shapes and dtypes

# Replay and the engine

# Bounds on memory.
CAPTURE_MAX_BYTES = 256 << 20  # that a captured call may allocate in all, and still be replayed
MAX_RECORDINGS = 32  # of one function or module
MAX_MISSES_SEEN = 8  # the latest calls without a recording, whose shapes show which sizes vary
MAX_COMMANDS_BEHIND_A_MASK = 32  # that a function computes, since a replay runs those twice
MAX_BINDINGS = 512  # sets of shapes for which one recording keeps its sizes
MAX_KEPT_LAUNCHES = 16_384  # of one recording, at all its sizes together: at most about 12 MB on `cpu`
MISSES_PER_EVICTION = 16  # after that, new sizes that run as plain operations before one takes the oldest's place
WORKSPACE_KEPT_BYTES = 16 << 20  # of temporaries that a recording keeps for a thread. More go back to the device's pool
PACKED_WEIGHTS_MAX_COPIES = 4  # a parameter's packed weights may take this many times its own size
BUFFER_REUSE_MAX_OVERSIZE = 4  # a temporary may take over a buffer of this many times its size
MAX_ROW_VERDICTS = 64  # sequences of operations for which a PyTorch cell remembers whether it mixes rows
STEP_REPLAY_MAX_RECORDINGS = 4  # of one call's steps, which differ in the branches that they take
CHECKPOINT_MIN_INTERVAL = 16  # steps, so that the checkpoints are at most this fraction of all the states
WINDOW_TARGET_COUNT = 24  # windows, with which one window's working memory is a small part of the output
WINDOWS_PER_KEPT_GRAPH = 12  # one window in so many keeps its graph; about half an output in all. Not timed

# Bounds on the time that is spent in looking for a captured function's model.
MODEL_SEARCH_MAX_OBJECTS = 4096
MODEL_SEARCH_MAX_ITEMS = 256  # of a container that is looked into

# Bounds on the time that is lost to recordings which are never replayed. A recording is paid for with credit, of which
# a function starts with enough for FREE_RECORDINGS, and never has more.
FREE_RECORDINGS = 8
REPLAYS_PER_RECORDING = 8
MISSES_BEFORE_PAUSING = 32  # in a row, after which most calls are not compared with the recordings
MISSES_PER_SKIP = 8  # for each so many misses, one more call is skipped between two that are compared
MAX_SKIPS = 255
RETRY_GROWTH = 4  # and one is recorded each time that the misses have grown by this factor
CAUSES_TO_AGREE = 4  # of the latest recordings, before a warning says that the same thing keeps changing

# The timings below are of `cpu`, on two cores of an AMD EPYC (Zen 5).

# Elements of an input, and bytes that a call allocates in all, above which it gets no automatic replay. Replay made a
# GRU 2.6 times as fast at 32 Ki elements, 1.5 times at 128 Ki, 1.2 at 512 Ki, and no faster at 4 Mi.
AUTO_REPLAY_MAX_ELEMENTS = 1 << 20
AUTO_REPLAY_MAX_BYTES = 64 << 20

# Steps that a cell which is not fused takes plainly, in one call or several, before one is recorded. In training with
# 8 rows of 64 units, on Zen 3, a call that recorded took 1.9 times as long as a plain loop at 8 steps, 1.04 times at 16
# and 0.78 at 24. Later calls took 0.35 times as long at 8 steps.
STEP_REPLAY_MIN_STEPS = 12

# Positions of a window, so that it pays for its Python and for reading the weights. Without these floors, an LSTM of
# 512 or 1024 units took 1 to 7% longer in inference, and 6 to 16% longer in training with `recompute`.
WINDOW_MIN_POSITIONS = 2048
WINDOW_MIN_POSITIONS_TRAINING = 512

# Factors by which a window may be smaller than the device prefers, to reach WINDOW_TARGET_COUNT and so save memory.
# Without these limits, an LSTM of 16 to 64 units took 1 to 17% longer in inference, and 44 to 82% longer in training.
WINDOW_MAX_SHRINK = 4
WINDOW_MAX_SHRINK_TRAINING = 8

# Scans

# Steps that a scan with `until` runs between two looks at whether all rows have stopped: at least so many, or else this
# share of those that it has run.
UNTIL_MIN_WINDOW_STEPS = 16
UNTIL_WINDOW_SHARE = 0.25

# Steps, below which a step that draws takes its own loop. It is never timed.
MIN_FUSED_STEPS_WITH_NOISE = 4

# Bounds on the time that is spent in racing a fused step against its own loop.
RACE_LARGE_ELEMENTS = 1 << 14  # of a call's states over all its steps, from which it is large
RACE_AFTER_LARGE_CALLS = 2  # of one kind
RACE_AFTER_SMALL_CALLS = 8  # each of which loses a millisecond at most
RACE_FIRST_STEPS = 32  # on which the race is run first
RACE_MAX_ROUNDS = 7
RACE_CLEAR_LEAD = 1.25  # times as fast, at which the fused form has won after two rounds
# Times as long as the loop, which the fused form may take if they have never raced; and by how much a race must differ
# from the last process's to change the path.
RACE_FIRST_MARGIN = 1.03
RACE_MARGIN = 1.12
MAX_RACES = 1024  # kinds of call that one scan remembers. A bound on memory

# Kernels of every device

# Seconds, builds included, after which the autotuner starts no further candidate. A bound on build time.
AUTOTUNE_MAX_SECONDS = 3.0
# Seconds for which a wait for a GPU spins before it sleeps, since a shorter wait would notice any sleep. Unmeasured.
WAIT_SPIN_SECONDS = 0.005
# Seconds of one such sleep. A bound on how late the end of a long wait is seen.
WAIT_MAX_SLEEP_SECONDS = 0.02
# Columns in a run that the first pass of `topk` sorts, and the largest k that takes the long one. On `cpu` (Zen 5),
# argmax of 256 x 4096 takes 2.3 times as long in short runs, and the top 100 of 64 x 4096 1.5 times in long ones.
TOP_LONG_RUN = 256
TOP_SHORT_RUN = 16
TOP_MAX_K_FOR_LONG_RUN = 8
