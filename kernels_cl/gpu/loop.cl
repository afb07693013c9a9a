// Shared by the three strategies for a time loop: block_persistent.cl, grid_persistent.cl and per_step.cl. A kernel is
// specialised to its cell's widths, but not to a batch size or a length. A loop with nests also takes `dims`, a table of
// the sizes that come at run time. The host defines:
//   ROWS                 the rows of the batch that a block works on at once, which make a tile
//   BACKWARD             whether time runs from the last step to the first
//   SHARED_MEMORY_QUADS  the size of the block's shared memory
//
// Comments use CUDA's words, and the dialect's macros OpenCL's. GROUP is the number of threads in a block, GROUP_ID is
// blockIdx.x, LOCAL_ID is threadIdx.x, and LOCAL is shared memory. A quad is four neighbouring elements, as in float4.

// On a CPU these kernels run only in tests, and PoCL would spend several seconds on optimising each.
#if defined(__OPENCL_VERSION__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma clang optimize off
#endif

// The gates are on a step's critical path. The fast exponential's error is about that of rounding its argument.
#if defined(QUICK_EXP) && BITS == 32
#define rx_sigmoid(x) (1.0f / (1.0f + QUICK_EXP(-(x))))
#endif

// An entry of the table of steps: how many rows are live, and where row 0 lies in each kind of slot.
#define READ_STEP(step, t) \
    UNROLL for (int field = 0; field < STEP_FIELDS; ++field) step[field] = steps[(t) * STEP_FIELDS + field]
#define COPY_STEP(to, from) UNROLL for (int field = 0; field < STEP_FIELDS; ++field) to[field] = from[field]

// The i-th of the steps [low, high) in the loop's direction. It is clamped to the last, so that a prefetch is safe.
#define NTH_STEP(i, low, high) (BACKWARD ? MAX((high) - 1 - (i), low) : MIN((low) + (i), (high) - 1))

// Elements k to k + 3 of a row, with zeros past its `depth`. `aligned` says that the row is made of whole quads, and
// `inside` that all four are in it. Some drivers execute a guarded load, so addresses are clamped instead.
#define ELEMENT_OR_ZERO(row, k, depth) ((k) < (depth) ? (row)[MIN(k, (depth) - 1)] : 0)
#define READ_QUAD(quad, SPACE, row, k, depth, aligned, inside) \
    if (aligned) { \
        quad = *(SPACE const Quad *)((row) + ((inside) ? (k) : MIN(k, (depth) - 4))); \
        if (!(inside) && (k) >= (depth)) quad.x = quad.y = quad.z = quad.w = 0; \
    } else { \
        quad.x = ELEMENT_OR_ZERO(row, k, depth); \
        quad.y = ELEMENT_OR_ZERO(row, (k) + 1, depth); \
        quad.z = ELEMENT_OR_ZERO(row, (k) + 2, depth); \
        quad.w = ELEMENT_OR_ZERO(row, (k) + 3, depth); \
    }

// A block computes COLUMNS columns of a matmul: all the gates of its units. Its threads split the inner dimension
// (sliced-K), as SLICES slices of SLICE_WIDTH threads. A thread has THREAD_COLUMNS columns, SLICE_WIDTH apart, and
// every SLICES-th quad of the inner dimension. So each weight belongs to one thread, and pack.cl lays the weights out
// as (block, QUADS, THREAD_COLUMNS, GROUP) quads. The weights of threads past the last slice are zeros.
#define SLICE MIN(LOCAL_ID / SLICE_WIDTH, SLICES - 1)
#define THREAD_WEIGHTS(packed, block) \
    ((GLOBAL const Quad *)(packed) + ((block) * QUADS * THREAD_COLUMNS * GROUP + LOCAL_ID))

// A thread works on THREAD_ROWS rows at once. If that gives it few sums, each is split into CHAINS accumulators, so
// that a multiply-add does not depend on the one before it.
#define CHAINS (THREAD_ROWS * THREAD_COLUMNS < 4 ? 4 : 1)
#define FOR_EACH_SUM(r, c) UNROLL for (int r = 0; r < THREAD_ROWS; ++r) UNROLL for (int c = 0; c < THREAD_COLUMNS; ++c)
#define DECLARE_SUMS \
    real sum[THREAD_ROWS][THREAD_COLUMNS][CHAINS]; \
    FOR_EACH_SUM(r, c) UNROLL for (int chain = 0; chain < CHAINS; ++chain) sum[r][c][chain] = 0
#define SUM_OF(part) (CHAINS == 1 ? part[0] : (part[0] + part[1 % CHAINS]) + (part[2 % CHAINS] + part[3 % CHAINS]))

// The thread's q-th quad of each row of the left operand, which is in shared memory: rows of DEPTH, PITCH apart.
#define READ_LEFT(quads, left, q) \
    UNROLL for (int r = 0; r < THREAD_ROWS; ++r) { \
        const int k = 4 * ((q) * SLICES + SLICE), inside = DEPTH % (4 * SLICES) == 0 || (q) < DEPTH / 4 / SLICES; \
        READ_QUAD((quads)[r], LOCAL, (left) + r * PITCH, k, DEPTH, ALIGNED, inside) \
    }

#define MULTIPLY_ADD(quads, weights) \
    FOR_EACH_SUM(r, c) sum[r][c][0] += (quads)[r].x * (weights)[c].x; \
    FOR_EACH_SUM(r, c) sum[r][c][1 % CHAINS] += (quads)[r].y * (weights)[c].y; \
    FOR_EACH_SUM(r, c) sum[r][c][2 % CHAINS] += (quads)[r].z * (weights)[c].z; \
    FOR_EACH_SUM(r, c) sum[r][c][3 % CHAINS] += (quads)[r].w * (weights)[c].w;

// Adds the thread's q-th quad to its sums. The weights of its columns are `stride` apart.
#define ACCUMULATE(left, q, weights, stride) \
    Quad left_quads[THREAD_ROWS], weight[THREAD_COLUMNS]; \
    UNROLL for (int c = 0; c < THREAD_COLUMNS; ++c) weight[c] = (weights)[c * (stride)]; \
    READ_LEFT(left_quads, left, q) \
    MULTIPLY_ADD(left_quads, weight)

// Stores the thread's sums in `scratch` for REDUCE_SLICES or, if there is only one slice, straight in `results`.
// A line of `scratch` is padded to SUM_PITCH, to avoid bank conflicts when it is read.
#define STORE_SUMS(results, first_row) \
    FOR_EACH_SUM(r, c) { \
        const int column = c * SLICE_WIDTH + LOCAL_ID; \
        const real total = SUM_OF(sum[r][c]); \
        if (SLICES > 1) scratch[(((first_row) + r) * THREAD_COLUMNS + c) * SUM_PITCH + LOCAL_ID] = total; \
        else if (LOCAL_ID < SLICE_WIDTH && column < COLUMNS) (results)[((first_row) + r) * COLUMNS + column] = total; \
    }

// Adds up the slices' sums into `results`, of shape (ROWS, COLUMNS).
#define REDUCE_SLICES(results) \
    SYNC_LOCAL; \
    if (SLICES > 1) { \
        for (int i = LOCAL_ID; i < rows * COLUMNS; i += GROUP) { \
            const int line = i / COLUMNS * THREAD_COLUMNS + i % COLUMNS / SLICE_WIDTH; \
            LOCAL const real *const sums = scratch + (line * SUM_PITCH + i % COLUMNS % SLICE_WIDTH); \
            real total = 0; \
            UNROLL_BY_2 for (int first = 0; first < SLICES; first += 8) { \
                real part[8]; \
                UNROLL for (int j = 0; j < 8; ++j) part[j] = first + j < SLICES ? sums[(first + j) * SLICE_WIDTH] : 0; \
                total += ((part[0] + part[1]) + (part[2] + part[3])) + ((part[4] + part[5]) + (part[6] + part[7])); \
            } \
            (results)[i] = total; \
        } \
        SYNC_LOCAL; \
    }

#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_BY_2 _Pragma("unroll 2")
#define UNROLL_BY_16 _Pragma("unroll 16")
