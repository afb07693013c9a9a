// The register-resident strategy: a matrix state stays in registers through the steps [low, high).
//
// A row of the batch has ROW_WARPS warps of WARP_SIZE threads, whose states never depend on each other. Along axis n
// of the state, a thread has registers r<n> for some indices from i<n> on, and holds every value of the step there.

// On a CPU this kernel runs only in tests, and PoCL would spend long on optimising it.
#if defined(__OPENCL_VERSION__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma clang optimize off
#endif

// Its error is about that of rounding its argument, and a state's decay may take one for every element.
#if defined(QUICK_EXP) && BITS == 32
#define rx_exp(x) QUICK_EXP(x)
#endif

#define EACH(r, count) UNROLL for (int r = 0; r < (count); ++r)
#define EACH_OF_FOUR(r, count) UNROLL for (int r = 4 * four; r < 4 * four + 4; ++r) if (r < (count))

// Between four neighbours in memory and four registers that lie `pitch` apart. Both pointers are to the last.
#define LOAD_QUAD(registers, pitch, memory) { \
        const Quad quad = *(GLOBAL const Quad *)((memory) - 3); \
        (registers)[-3 * (pitch)] = quad.x, (registers)[-2 * (pitch)] = quad.y; \
        (registers)[-(pitch)] = quad.z, (registers)[0] = quad.w; \
    }
#define STORE_QUAD(registers, pitch, memory) { \
        Quad quad; \
        quad.x = (registers)[-3 * (pitch)], quad.y = (registers)[-2 * (pitch)]; \
        quad.z = (registers)[-(pitch)], quad.w = (registers)[0]; \
        *(GLOBAL Quad *)((memory) - 3) = quad; \
    }

$lanes

// Combines the `count` tiles, of `size` elements, that each of the block's warps has put into shared memory.
#define BLOCK_WARPS (GROUP / WARP_SIZE)
#define MERGE_WARPS(COMBINE, size, count, tiles, merged) \
    EACH(round, CEIL_DIV(size, GROUP)) { \
        const int element = MIN(round * GROUP + LOCAL_ID, (size) - 1); \
        real total = (tiles)[element]; \
        EACH(other, BLOCK_WARPS) EACH(tile, count) \
            if (other || tile) total = COMBINE(total, (tiles)[other * STAGED + tile * (size) + element]); \
        if (round * GROUP + LOCAL_ID < (size)) (merged)[element] = total; \
    }

// The line of the row's step with this number in the launch, or of its last one.
#define READ_STEP(line, turn) \
    EACH(field, STEP_FIELDS) \
        line[field] = steps[(BACKWARD ? MAX(end - 1 - (turn), low) : MIN(low + (turn), end - 1)) * STEP_FIELDS + field]

KERNEL gpu_resident(const int first_block, const int low, const int high,
                    const int first_position,   // of the step `low`
                    GLOBAL const int *steps,    // (length, STEP_FIELDS)
                    GLOBAL const int *lengths,  // (rows,)
                    GLOBAL real *exports,       // a line for each of the launch's positions, for resident_finish.cl
                    $parameters)
{
    SHARED real exchange[MAX(EXCHANGED * GROUP, 1)];
    SHARED real staging[MAX(2 * BLOCK_WARPS * STAGED, 1)];  // steps take turns with its halves, and so need one barrier
    const int own_staging = LOCAL_ID / WARP_SIZE * STAGED;
    const int block = first_block + GROUP_ID, row = block / ROW_BLOCKS;
    const int warp = (block % ROW_BLOCKS * GROUP + LOCAL_ID) / WARP_SIZE;
    const int active = ROW_BLOCKS * GROUP == ROW_WARPS * WARP_SIZE || warp < ROW_WARPS;
    const int end = MIN(high, lengths[row]);
    $indices
    $registers

    // Inputs are fetched a step ahead, and so the lines that say where they are two steps ahead.
    int now[STEP_FIELDS], next[STEP_FIELDS], later[STEP_FIELDS];
    READ_STEP(now, 0);
    READ_STEP(next, 1);
    $load_now
    $load_first
    _Pragma("unroll 1") for (int turn = 0; turn < end - low; ++turn) {
        const int is_last = turn == end - low - 1;
        GLOBAL real *const exported = exports + (now[STEP] - first_position + row) * EXPORT_WIDTH;
        LOCAL real *const staged = staging + (turn & 1) * BLOCK_WARPS * STAGED;
        $advance
        READ_STEP(later, turn + 2);
        $load_next
        $step
        $reload
        $merge_exports
        EACH(field, STEP_FIELDS) now[field] = next[field], next[field] = later[field];
    }
}
