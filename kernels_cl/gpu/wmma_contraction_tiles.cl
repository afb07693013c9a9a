// contraction_tiles.cl on tensor cores. The operands are rounded on their way into shared memory, where each row or
// column is a line of words. A warp has WARP_FRAGMENTS neighbouring 16 x 16 parts of the result.

#define TILE_WORDS (TILE_DEPTH / WORD_VALUES)
#define PITCH (TILE_WORDS + 4)
#define SUM_PITCH (TILE + 8)
#define DECLARE_TILES \
    SHARED __align__(32) real a_tile[TILE * PITCH]; \
    SHARED __align__(32) real b_tile[TILE * PITCH]; \
    SHARED __align__(32) real sum_tile[TILE * SUM_PITCH]

INLINE void gather_tile(real *tile, const real *from, const int *down, const int *across, const int depth,
                        const int along_inner)
{
    UNROLL for (int first = 0; first < TILE_WORDS * TILE; first += GROUP) {
        const int i = first + LOCAL_ID;
        const int word = along_inner ? i % TILE_WORDS : i / TILE, j = along_inner ? i / TILE_WORDS : i % TILE;
        real values[WORD_VALUES];
        UNROLL for (int v = 0; v < WORD_VALUES; ++v) {
            const int k = word * WORD_VALUES + v;
            const real value = from[down[k] + across[j]];
            values[v] = k < depth ? value : 0;
        }
        tile[j * PITCH + word] = word_of(values);
    }
}

enum { ROW_FRAGMENTS = TILE / FRAGMENT_LINES, WARP_FRAGMENTS = ROW_FRAGMENTS * ROW_FRAGMENTS * WARP / GROUP };
#define DECLARE_SUMS \
    const int warp_row = LOCAL_ID / WARP * WARP_FRAGMENTS / ROW_FRAGMENTS * FRAGMENT_LINES; \
    const int warp_column = LOCAL_ID / WARP * WARP_FRAGMENTS % ROW_FRAGMENTS * FRAGMENT_LINES; \
    Sums sums[WARP_FRAGMENTS] = {}

#define MULTIPLY_TILES \
    UNROLL for (int word = 0; word < TILE_WORDS; word += FRAGMENT_WORDS) { \
        const Quad a_fragment = load_left(a_tile + warp_row * PITCH + word, PITCH); \
        UNROLL for (int c = 0; c < WARP_FRAGMENTS; ++c) { \
            const Quad b_fragment = load_right(b_tile + (warp_column + c * FRAGMENT_LINES) * PITCH + word, PITCH); \
            mma(sums[c], a_fragment, b_fragment); \
        } \
    }

#define FINISH_SUMS \
    UNROLL for (int c = 0; c < WARP_FRAGMENTS; ++c) { \
        store_sums(sums[c], sum_tile + warp_row * SUM_PITCH + warp_column + c * FRAGMENT_LINES, SUM_PITCH); \
    } \
    SYNC_LOCAL
#define SUM(r, j) sum_tile[((r) * SIDE + y) * SUM_PITCH + (j) * SIDE + x]
