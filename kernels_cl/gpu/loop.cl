// What the strategies for a GPU's time loop share: gpu/block_persistent.cl, gpu/grid_persistent.cl and gpu/per_step.cl. A kernel is built
// for its cell's widths, and for no batch size or length. The host defines:
//   ROWS        the rows that a group works on at once, which make a tile
//   BACKWARD    whether time runs from the last step to the first
//   CHIP_QUADS  the size of the group's local memory

// On a CPU these kernels only serve to be checked, and PoCL would spend several seconds on optimising each.
#if defined(__OPENCL_VERSION__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma clang optimize off
#endif

// A step waits for its gates one after another, and their arguments are rounded sums anyway.
#if defined(QUICK_EXP) && BITS == 32
#define rx_sigmoid(x) (1.0f / (1.0f + QUICK_EXP(-(x))))
#endif

// A line of the table of steps: how many rows are live, and where row 0 lies in each kind of slot.
#define READ_STEP(step, t) \
    UNROLL for (int field = 0; field < STEP_FIELDS; ++field) step[field] = steps[(t) * STEP_FIELDS + field]
#define COPY_STEP(to, from) UNROLL for (int field = 0; field < STEP_FIELDS; ++field) to[field] = from[field]

// The i-th of the steps [low, high) in the loop's direction. Past the end it stays at the last, so it can be read.
#define NTH_STEP(i, low, high) (BACKWARD ? MAX((high) - 1 - (i), low) : MIN((low) + (i), (high) - 1))

// Four terms of a row, from `term` on, with zeros past its `depth`. `aligned` says that the row is made of whole quads,
// and `inside` that all four terms are in it. Some drivers execute a guarded load, so addresses are clamped instead.
#define TERM_OR_ZERO(row, term, depth) ((term) < (depth) ? (row)[MIN(term, (depth) - 1)] : 0)
#define READ_QUAD(quad, SPACE, row, term, depth, aligned, inside) \
    if (aligned) { \
        quad = *(SPACE const Quad *)((row) + ((inside) ? (term) : MIN(term, (depth) - 4))); \
        if (!(inside) && (term) >= (depth)) quad.x = quad.y = quad.z = quad.w = 0; \
    } else { \
        quad.x = TERM_OR_ZERO(row, term, depth); \
        quad.y = TERM_OR_ZERO(row, (term) + 1, depth); \
        quad.z = TERM_OR_ZERO(row, (term) + 2, depth); \
        quad.w = TERM_OR_ZERO(row, (term) + 3, depth); \
    }

// A product gives a group COLUMNS columns: all the gates of its units. Its items form SLICES lines of ACROSS. An item
// has ITEM_COLUMNS columns, ACROSS apart, and every SLICES-th quad of terms. So each weight belongs to one item, and
// gpu/pack.cl lays them out as (member, QUADS, ITEM_COLUMNS, GROUP) quads. Items past the last line have zeros.
#define SLICE MIN(LOCAL_ID / ACROSS, SLICES - 1)
#define OWN_WEIGHTS(packed, member) \
    ((GLOBAL const Quad *)(packed) + ((member) * QUADS * ITEM_COLUMNS * GROUP + LOCAL_ID))

// An item works on PASS_ROWS rows at once. Where that makes few sums, each is kept in CHAINS parts, so that no
// multiplication has to wait for the one before it.
#define CHAINS (PASS_ROWS * ITEM_COLUMNS < 4 ? 4 : 1)
#define FOR_EACH_SUM(r, c) UNROLL for (int r = 0; r < PASS_ROWS; ++r) UNROLL for (int c = 0; c < ITEM_COLUMNS; ++c)
#define DECLARE_SUMS \
    real sum[PASS_ROWS][ITEM_COLUMNS][CHAINS]; \
    FOR_EACH_SUM(r, c) UNROLL for (int chain = 0; chain < CHAINS; ++chain) sum[r][c][chain] = 0
#define SUM_OF(part) (CHAINS == 1 ? part[0] : (part[0] + part[1 % CHAINS]) + (part[2 % CHAINS] + part[3 % CHAINS]))

// The item's q-th quad of terms, in each row. `left` is in local memory, with DEPTH terms in rows PITCH apart.
#define READ_FACTORS(factors, left, q) \
    UNROLL for (int r = 0; r < PASS_ROWS; ++r) { \
        const int term = 4 * ((q) * SLICES + SLICE), inside = DEPTH % (4 * SLICES) == 0 || (q) < DEPTH / 4 / SLICES; \
        READ_QUAD((factors)[r], LOCAL, (left) + r * PITCH, term, DEPTH, ALIGNED, inside) \
    }

#define MULTIPLY(factors, weights) \
    FOR_EACH_SUM(r, c) sum[r][c][0] += (factors)[r].x * (weights)[c].x; \
    FOR_EACH_SUM(r, c) sum[r][c][1 % CHAINS] += (factors)[r].y * (weights)[c].y; \
    FOR_EACH_SUM(r, c) sum[r][c][2 % CHAINS] += (factors)[r].z * (weights)[c].z; \
    FOR_EACH_SUM(r, c) sum[r][c][3 % CHAINS] += (factors)[r].w * (weights)[c].w;

// Adds the q-th quad, whose weights are `stride` apart.
#define ACCUMULATE(left, q, weights, stride) \
    Quad factors[PASS_ROWS], weight[ITEM_COLUMNS]; \
    UNROLL for (int c = 0; c < ITEM_COLUMNS; ++c) weight[c] = (weights)[c * (stride)]; \
    READ_FACTORS(factors, left, q) \
    MULTIPLY(factors, weight)

// The slices' sums meet in `work`, and leave `results` of (ROWS, COLUMNS). One slice has nobody to meet.
// A line of `work` is padded to SUM_PITCH, so that the items that read it fall on different banks.
#define HAND_IN(results, first_row) \
    FOR_EACH_SUM(r, c) { \
        const int column = c * ACROSS + LOCAL_ID; \
        const real total = SUM_OF(sum[r][c]); \
        if (SLICES > 1) work[(((first_row) + r) * ITEM_COLUMNS + c) * SUM_PITCH + LOCAL_ID] = total; \
        else if (LOCAL_ID < ACROSS && column < COLUMNS) (results)[((first_row) + r) * COLUMNS + column] = total; \
    }

#define MEET(results) \
    SYNC_LOCAL; \
    if (SLICES > 1) { \
        for (int i = LOCAL_ID; i < rows * COLUMNS; i += GROUP) { \
            const int line = i / COLUMNS * ITEM_COLUMNS + i % COLUMNS / ACROSS; \
            LOCAL const real *const sums = work + (line * SUM_PITCH + i % COLUMNS % ACROSS); \
            real total = 0; \
            UNROLL_BY_2 for (int first = 0; first < SLICES; first += 8) { \
                real part[8]; \
                UNROLL for (int k = 0; k < 8; ++k) part[k] = first + k < SLICES ? sums[(first + k) * ACROSS] : 0; \
                total += ((part[0] + part[1]) + (part[2] + part[3])) + ((part[4] + part[5]) + (part[6] + part[7])); \
            } \
            (results)[i] = total; \
        } \
        SYNC_LOCAL; \
    }

#define ROLLED _Pragma("unroll 1")
#define UNROLL_BY_2 _Pragma("unroll 2")
#define UNROLL_BY_16 _Pragma("unroll 16")
