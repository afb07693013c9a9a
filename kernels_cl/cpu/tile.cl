// The micro-kernel of every matmul on a CPU: up to TILE_ROWS x TILE_VECTORS accumulators, held in registers.
// Its operands, and its depth, are in the words of cpu/pairs.cl.

#define TILE_ROWS 6
#define PANEL (TILE_VECTORS * LANES)

#define LINE (64 / (int)sizeof(real))  // of a cache
#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p))
#define PREFETCH_TO_WRITE(p) __builtin_prefetch((const void *)(size_t)(p), 1)
#define PREFETCH_FAR(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)  // as far as the second level
#else
#define PREFETCH(p)
#define PREFETCH_TO_WRITE(p)
#define PREFETCH_FAR(p)
#endif

typedef struct {
    GLOBAL const real *a;      // (rows, depth)
    int a_row, a_step;         // its strides
    GLOBAL const V *b;         // (depth, TILE_VECTORS), from cpu/pack.cl
    int depth;
    GLOBAL const real *start;  // (rows, PANEL), or null for zeros
    int start_row;
    GLOBAL real *c;            // (rows, PANEL) = start + a @ b
    int c_row;
    GLOBAL const real *later;  // what other tiles will need, of which this one prefetches a little with each word
    int later_step;
} Tile;

// The accumulators are named, not indexed: whether an array stays in registers is up to each driver's unroller.
#define EACH_VECTOR(DO, r) DO(r, 0) DO(r, 1) DO(r, 2) DO(r, 3)
#define EACH_SUM(DO) \
    EACH_VECTOR(DO, 0) EACH_VECTOR(DO, 1) EACH_VECTOR(DO, 2) EACH_VECTOR(DO, 3) EACH_VECTOR(DO, 4) EACH_VECTOR(DO, 5)
#define DECLARE_SUM(r, v) V sum##r##v = K(0);

#ifdef TILE_IS_LINKED
void (*rnnx_tile)(const Tile *t, int rows, int vectors);  // the host points it at one build that all kernels share
#define tile rnnx_tile
#else

#define USED(r, v) (r < ROWS && v < VECTORS)
#define ROW(r) MIN(r, last_row)
#define START_SUM(r, v) if (USED(r, v)) sum##r##v = WHOLE(t.start + ROW(r) * t.start_row + v * LANES);
#define ADD_TO_SUM(r, v) if (USED(r, v)) MULTIPLY_ADD(sum##r##v, K(a[ROW(r) * a_row]), b[v]);
#define ADD_TO_SPARE(r, v) \
    if (r >= 3 && USED(r - 3, v)) MULTIPLY_ADD(sum##r##v, K(a[ROW(r - 3) * a_row + t.a_step]), b[TILE_VECTORS + v]);
#define ADD_SPARE(v) sum0##v += sum3##v, sum1##v += sum4##v;
#define STORE_SUM(r, v) if (USED(r, v)) WHOLE(t.c + ROW(r) * t.c_row + v * LANES) = sum##r##v;

// ROWS and VECTORS are constants at each call. Rows past `last_row` repeat it, to no effect.
INLINE void tile_of(const int ROWS, const int VECTORS, const Tile t, const int last_row)
{
    EACH_SUM(DECLARE_SUM)
    if (t.start) {
        EACH_SUM(START_SUM)
    }
    const long a_row = t.a_row;
    GLOBAL const real *a = t.a;
    GLOBAL const V *b = t.b, *const end = b + t.depth * TILE_VECTORS;
    if (ROWS <= 2) {  // so few sums would wait for their own last addition: every other word goes to a spare one
        for (; b + TILE_VECTORS < end; a += 2 * t.a_step, b += 2 * TILE_VECTORS) {
            EACH_SUM(ADD_TO_SUM)
            EACH_SUM(ADD_TO_SPARE)
        }
        ADD_SPARE(0) ADD_SPARE(1) ADD_SPARE(2) ADD_SPARE(3)
    }
    GLOBAL const real *later = t.later;
    _Pragma("nounroll") for (; b != end; a += t.a_step, b += TILE_VECTORS, later += t.later_step) {
        PREFETCH_FAR(later);
        EACH_SUM(ADD_TO_SUM)
    }
    EACH_SUM(STORE_SUM)
}

INLINE void partial_tile(const int VECTORS, const Tile *t, const int rows)
{
    if (rows > 4) tile_of(6, VECTORS, *t, rows - 1);
    else if (rows > 2) tile_of(4, VECTORS, *t, rows - 1);
    else tile_of(2, VECTORS, *t, rows - 1);
}

// Writes exactly `rows` x `vectors`.
NOINLINE void tile(const Tile *t, const int rows, const int vectors)
{
    if (vectors == TILE_VECTORS) {
        if (rows == 6) tile_of(6, TILE_VECTORS, *t, 5);
        else if (rows == 5) tile_of(5, TILE_VECTORS, *t, 4);
        else if (rows == 4) tile_of(4, TILE_VECTORS, *t, 3);
        else if (rows == 3) tile_of(3, TILE_VECTORS, *t, 2);
        else if (rows == 2) tile_of(2, TILE_VECTORS, *t, 1);
        else tile_of(1, TILE_VECTORS, *t, 0);
    }
    else if (vectors == 1) partial_tile(1, t, rows);
#if TILE_VECTORS == 4
    else if (vectors == 2) partial_tile(2, t, rows);
    else partial_tile(3, t, rows);
#endif
}

#endif

// A block of b that comes from the last cache would hold up its first tile. So the tiles of the block before it, as
// many as it takes, each fetch a line with every word.
INLINE void prefetch_during(Tile *t, GLOBAL const V *next_block, const int number)
{
    const int takes_part = number * LINE < PANEL;
    t->later = takes_part ? (GLOBAL const real *)next_block + number * LINE * t->depth : t->a;
    t->later_step = takes_part ? LINE : 0;
}

// The height of the next tile. Heights are balanced, since a short tile is slow: 7 rows become 4 and 3.
INLINE int tile_height(int rows_left)
{
    if (rows_left <= 6) return rows_left;
    if (rows_left <= 10) return (rows_left + 1) / 2;
    return rows_left <= 20 && rows_left % 6 ? 5 : 6;
}
