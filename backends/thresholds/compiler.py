"""Thresholds of the cell compiler and of guards, which hold on every device.

A time is that of a forward and a backward pass on `cpu`, on two cores of an AMD EPYC (Zen 5). None is from a GPU.
"""

# Elements of a row, up to which a broadcast or a context may be written out for every step, so that what reads it can
# be hoisted. With no limit, a matmul of a context of 60 x 128 times the input takes 10.8 times as long.
MAX_HOISTED_COPIES = 2048

# Lines of a view, up to which its axis is unrolled. Without unrolling, a gated sum over a stack of 3 x 128 takes 12%
# longer.
MAX_UNROLLED_LINES = 8

# Cheap operations that a nest repeats rather than load their result. Always loading makes a delta rule 11% slower.
MAX_RECOMPUTED_OPERATIONS = 4

# Elements of an outer product to those of its factors, from which it is summed after the loop by one matmul. Summing
# in the loop makes a cell with four heads of 64 x 64 weights 18% slower.
MIN_OUTER_PRODUCT_RATIO = 4

# A contraction runs on tiles if one row of the batch has so many multiply-accumulates, and no side of its matmul is
# shorter than this. With a shared operand, only the sides of that one count.
MIN_SHARED_CONTRACTION_MACS = 2048
MIN_SHARED_CONTRACTION_SIDE = 4
MIN_CONTRACTION_MACS = 8192
MIN_CONTRACTION_SIDE = 8

# Times the output's size, above which a value is recomputed, and a state checkpointed, instead of kept for every step.
# Keeping all makes a delta rule on four heads of 64 x 64 21% slower.
MIN_BULKY_OUTPUTS = 4
# A value that is so many times smaller than the largest state or context is kept all the same. Recomputing the scores
# of an attention over 400 positions makes it 18% slower.
MAX_LEAF_TO_BULKY_RATIO = 16

# Bounds on the time to compile, not timed one by one.
MAX_BUILD_COST = 12_000  # operations in a cell's loops, each of which takes a C compiler about 2 ms
STAGE_BUILD_COST = 30  # operations that a stage, a nest or a matmul counts as
FREE_COLUMN_BLOCKS = 200  # column blocks that any graph may be cut into, before its slices become nests instead
COLUMN_BLOCKS_PER_NODE = 3  # and more for each of its nodes
MAX_GRADIENT_TERMS = 32  # terms of a shared tensor's gradient that are searched for outer products
MAX_POLYNOMIAL_TERMS = 64  # terms in matching a standard cell, where multiplying out could take exponential time
MAX_STANDARD_CELL_NODES = 100  # nodes in a graph that is matched: twice what the longest spelling has

# A bound on a kernel's arguments: slots for one kind of value, after which the rest share one.
MAX_SLOTS_PER_KIND = 12

# Bounds on memory.
MAX_CACHED_TRACES = 256  # of built-in cells
MAX_GUARDED_INPUT_SHAPES = 256  # for each of which a cell keeps the guards that say it has no effect

# Bounds on what guards compare before each call. Not timed.
MAX_GUARDED_ITEMS = 20_000  # of containers
MAX_PATTERN_ITEMS = 64  # of a container in a closure; a larger one is guarded as the one object that it is
MAX_GUARDED_BYTES = 4 << 20  # of NumPy arrays
