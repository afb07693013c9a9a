// Loads and stores of the first n <= LANES elements of a vector. None touches memory beyond those n.

#if LANES == 1

// Macros, since with one lane the memory may hold another type than `real`.
#define load(p, n) ((real)*(p))
#define load_strided(p, stride, n) ((real)*(p))
#define store(v, p, n) (*(p) = (v))
#define store_strided(v, p, stride, n) (*(p) = (v))
#define keep_lanes(v, n, fill) (v)
#define FOLD_LANES(v, COMBINE)
#define first_lane(v) (v)

#else

typedef union {
    V vector;
    real lanes[LANES];
} Lanes;

// PoCL's vloadn and vstoren move a wide vector in three parts.
typedef V UnalignedV __attribute__((aligned(sizeof(real))));
#define WHOLE(p) (*(GLOBAL UnalignedV *)(p))

// The rare cases stay out of line, which keeps kernels small and quick to build.
// A gathered vector is put together in a register: in memory, its load would wait for the stores of all its lanes.
NOINLINE V gather(GLOBAL const real *p, index_t stride, int n)
{
    Lanes part;
    if (n == LANES) {
        UNROLL for (int i = 0; i < LANES; ++i) part.lanes[i] = p[i * stride];
        return part.vector;
    }
    UNROLL for (int i = 0; i < LANES; ++i) part.lanes[i] = i < n ? p[i * stride] : 0;
    return part.vector;
}

NOINLINE void scatter(const real *lanes, GLOBAL real *p, index_t stride, int n)
{
    UNROLL for (int i = 0; i < LANES; ++i) if (i < n) p[i * stride] = lanes[i];
}

// The end of a row is not rare. Where the compiler shows the processor's masked moves, it takes one instruction.
#if BITS == 32 && LANES == 16 && defined(__AVX512F__)
#define LOAD_FIRST(p, n) __builtin_ia32_loadups512_mask((const float *)(size_t)(p), K(0), (1 << (n)) - 1)
#define STORE_FIRST(v, p, n) __builtin_ia32_storeups512_mask((float *)(size_t)(p), v, (1 << (n)) - 1)
#elif BITS == 32 && LANES == 8 && defined(__AVX__)
#define LOAD_FIRST(p, n) __builtin_ia32_maskloadps256((const V *)(size_t)(p), (VI){0, 1, 2, 3, 4, 5, 6, 7} < (n))
#define STORE_FIRST(v, p, n) __builtin_ia32_maskstoreps256((V *)(size_t)(p), (VI){0, 1, 2, 3, 4, 5, 6, 7} < (n), v)
#endif

INLINE V load_strided(GLOBAL const real *p, index_t stride, int n)
{
    if (stride == 1 && n == LANES) return WHOLE(p);
#ifdef LOAD_FIRST
    if (stride == 1) return LOAD_FIRST(p, n);
#endif
    if (stride == 0) return K(*p);
    return gather(p, stride, n);
}

INLINE void store_strided(V v, GLOBAL real *p, index_t stride, int n)
{
    if (stride == 1 && n == LANES) {
        WHOLE(p) = v;
#ifdef STORE_FIRST
    } else if (stride == 1) {
        STORE_FIRST(v, p, n);
#endif
    } else {
        Lanes part;
        part.vector = v;
        scatter(part.lanes, p, stride, n);
    }
}

#define load(p, n) load_strided(p, 1, n)
#define store(v, p, n) store_strided(v, p, 1, n)

INLINE V keep_lanes(V v, int n, V fill)
{
    Lanes number;
    UNROLL for (int i = 0; i < LANES; ++i) number.lanes[i] = i;
    return SELECT(number.vector < K(n), v, fill);
}

// Of LANES vectors.
INLINE void transpose(V *block)
{
    UNROLL for (int left = LANES; left > 1; left /= 2) {
        V next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; ++i) {
            next[i] = EVENS(block[2 * i], block[2 * i + 1]);
            next[i + LANES / 2] = ODDS(block[2 * i], block[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < LANES; ++i) block[i] = next[i];
    }
}

// Leaves the combination of all the lanes of v in each of them.
#define FOLD_LANES(v, COMBINE) \
    UNROLL for (int left = LANES; left > 1; left /= 2) v = COMBINE(EVENS(v, v), ODDS(v, v))

#endif

// The reductions. Unlike fmax and fmin, rx_max and rx_min pass a NaN on.
INLINE V rx_sum(V a, V b) { return a + b; }
INLINE V rx_max(V a, V b) { return SELECT((a > b) | (a != a), a, b); }
INLINE V rx_min(V a, V b) { return SELECT((a < b) | (a != a), a, b); }
