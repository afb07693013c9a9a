#include <math.h> /* for INFINITY and NAN alone: no math library is called */
#include <string.h>

/* V is a vector of LANES floats. Define RNNX_PLAIN_C to do without the compiler's extensions. */
#if defined(RNNX_PLAIN_C) || defined(__TINYC__) || !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#define EXTENSIONS 0
#else
#define EXTENSIONS 1
#endif

#if !EXTENSIONS
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

/* The math below depends on the order of its sums, whatever -ffast-math allows, and gains from fused multiply-adds. */
#if defined(__clang__)
#if __clang_major__ >= 12
#pragma clang fp reassociate(off) contract(fast)
#endif
#elif defined(__GNUC__) && !defined(__TINYC__)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-finite-math-only", "fp-contract=fast")
#endif

#if defined(__GNUC__) || defined(__clang__)
#define MAY_BE_UNUSED __attribute__((unused))
#else
#define MAY_BE_UNUSED
#endif

#if EXTENSIONS && defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline, unused))
#define NOINLINE static __attribute__((noinline, unused))
#else
#define INLINE static inline MAY_BE_UNUSED
#define NOINLINE static MAY_BE_UNUSED
#endif

#if !EXTENSIONS || !defined(__OPTIMIZE__)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* Interleaving two vectors' work hides the latency of each. */
#if LANES > 1 && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__) && !defined(__clang__)
#define INTERLEAVES
#define IN_PAIRS _Pragma("GCC unroll 2")
#else
#define IN_PAIRS
#endif

#if LANES > 1
#define RESTRICT __restrict
#define ALIGNED __attribute__((aligned(4 * LANES)))

typedef float V __attribute__((vector_size(4 * LANES)));
typedef int VI __attribute__((vector_size(4 * LANES)));
typedef float UnalignedV __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define LANE(v, i) (v)[i]
#define TO_BITS(x) ((VI)(x))
#define FROM_BITS(x) ((V)(x))
#define TO_FLOAT(x) __builtin_convertvector(x, V)
#define TO_EXPONENT << 23

INLINE V splat(float x)
{
    const V zeros = {0};
    return x - zeros;
}

INLINE V SELECT(VI mask, V a, V b) { return (V)((mask & (VI)a) | (~mask & (VI)b)); }
#else
#define RESTRICT
#define ALIGNED

typedef float V;
typedef int VI;
#define LANE(v, i) (v)
#define TO_FLOAT(x) ((float)(x))
#define TO_EXPONENT *0x800000u
#define splat(x) (x)

typedef union {
    float number;
    uint32_t bits;
} Word;

INLINE VI TO_BITS(float x)
{
    Word word;
    word.number = x;
    return (VI)word.bits;
}

INLINE float FROM_BITS(uint32_t bits)
{
    Word word;
    word.bits = bits;
    return word.number;
}

INLINE V SELECT(VI condition, V a, V b) { return condition ? a : b; }
#endif

typedef union {
    V vector;
    float lanes[LANES];
} Lanes;

#define K(x) splat((float)(x))
#define TRUTH(condition) SELECT(condition, K(1), K(0))
#define first_lane(v) LANE(v, 0)

#define CLAMP clamp
INLINE V clamp(V x, V low, V high) /* lets a NaN through */
{
#if LANES >= 8
    __asm__("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(low));
    __asm__("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(high));
    return x;
#else
    x = SELECT(x < low, low, x);
    return SELECT(x > high, high, x);
#endif
}

/* One stream has little else to do while it waits for a gate. This ratio of polynomials, which is within 4e-7, has half
 * the latency of an exponential. */
#undef tanh
#define tanh rational_tanh
INLINE V rational_tanh(V any)
{
    const V x = clamp(any, K(-9), K(9)), z = x * x, zz = z * z;
    const V above = (1.0f + z * 0.13428353f) + zz * ((0.0035520834f + z * 2.1555281e-5f) + zz * 1.4711391e-8f);
    const V below = (1.0f + z * 0.4676168f) + zz * ((0.026091123f + z * 0.0003378663f) + zz * 8.321275e-7f);
    return clamp(x * above / below, K(-1), K(1));
}

/* Loads and stores take the first n lanes, and touch no memory beyond those. `type` is always a constant. */
enum { FLOAT32, INT32, INT8, BFLOAT16 };

INLINE float element(const void *p, int type, int i)
{
    if (type == INT32) return (float)((const int32_t *)p)[i];
    if (type == INT8) return ((const int8_t *)p)[i];
    if (type == FLOAT32) return ((const float *)p)[i];
    {
        const uint32_t bits = (uint32_t)((const uint16_t *)p)[i] << 16;
        float number;
        memcpy(&number, &bits, sizeof number);
        return number;
    }
}

INLINE const void *moved(const void *p, int type, int by)
{
    return (const char *)p + by * (type == INT8 ? 1 : type == BFLOAT16 ? 2 : 4);
}

INLINE V load(const void *p, int type, int stride, int n)
{
    V v = K(0);
    if (stride == 0) return splat(element(p, type, 0));
#if LANES == 4 && !defined(__SSE4_1__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    if (stride == 1 && n == LANES && type == INT8) { /* each lane keeps one byte of a word, and scales it down */
        const VI masks = {0xFF, 0xFF00, 0xFF0000, -0x1000000};
        const V scales = {1.0f, 1.0f / 0x100, 1.0f / 0x10000, 1.0f / 0x1000000}, offsets = {128, 128, 128, 0};
        int word;
        memcpy(&word, p, sizeof word);
        return TO_FLOAT(masks & (word ^ 0x808080)) * scales - offsets;
    }
#endif
#if LANES > 1
    if (stride == 1 && n == LANES && type == FLOAT32) return *(const UnalignedV *)p;
    if (stride == 1 && n == LANES && (type == INT8 || type == BFLOAT16)) {
        VI wide = {0};
        UNROLL for (int i = 0; i < LANES; ++i) wide[i] = type == INT8 ? ((const int8_t *)p)[i] : ((const uint16_t *)p)[i];
        return type == INT8 ? TO_FLOAT(wide) : FROM_BITS(wide << 16);
    }
#endif
    UNROLL for (int i = 0; i < LANES; ++i) if (i < n) LANE(v, i) = element(p, type, i * stride);
    return v;
}

INLINE void store(V v, void *p, int type, int stride, int n)
{
#if LANES > 1
    if (stride == 1 && n == LANES && type == FLOAT32) {
        *(UnalignedV *)p = v;
        return;
    }
#endif
    UNROLL for (int i = 0; i < LANES; ++i) {
        const float x = LANE(v, i);
        if (i < n && type == FLOAT32) ((float *)p)[i * stride] = x;
        if (i < n && type == INT32) ((int32_t *)p)[i * stride] = x > -2e9f && x < 2e9f ? (int32_t)x : INT32_MIN;
    }
}

/* From a table of `size` entries, which lie `spacing` apart. An index outside it gives zero. */
INLINE int is_inside(float index, int size) { return index >= 0 && index < (float)size; }

INLINE V look_up(const void *p, int type, int stride, int n, V index, int size, int spacing)
{
    if (!is_inside(first_lane(index), size)) return K(0);
    return load(moved(p, type, (int)first_lane(index) * spacing), type, stride, n);
}

INLINE V look_up_each(const void *p, int type, int stride, int n, V indices, int size, int spacing)
{
    V v = K(0);
    for (int i = 0; i < n; ++i) {
        const float index = LANE(indices, i);
        if (is_inside(index, size)) LANE(v, i) = element(p, type, i * stride + (int)index * spacing);
    }
    return v;
}

INLINE V keep_lanes(V v, int n, V fill)
{
    V numbers = K(0);
    UNROLL for (int i = 0; i < LANES; ++i) LANE(numbers, i) = (float)i;
    return n == LANES ? v : SELECT(numbers < K(n), v, fill);
}

INLINE V swapped_lanes(V v, int distance)
{
    V other = v;
    UNROLL for (int i = 0; i < LANES; ++i) LANE(other, i) = LANE(v, i ^ distance);
    (void)distance;
    return other;
}

/* Leaves the combination of all the lanes of v in each of them. */
#define FOLD_LANES(v, COMBINE) \
    v = LANES > 8 ? COMBINE(v, swapped_lanes(v, 8 % LANES)) : v, v = LANES > 4 ? COMBINE(v, swapped_lanes(v, 4 % LANES)) : v, \
    v = LANES > 2 ? COMBINE(v, swapped_lanes(v, 2 % LANES)) : v, v = LANES > 1 ? COMBINE(v, swapped_lanes(v, 1 % LANES)) : v

/* Runs the statements for each vector of `count` elements. It starts at element i, and has n of them. */
#define FOR_VECTORS(i, count, ...) \
    IN_PAIRS for (int i = 0; i < (count) / LANES * LANES; i += LANES) { const int n = LANES; __VA_ARGS__ } \
    if ((count) % LANES) { const int i = (count) / LANES * LANES, n = (count) % LANES; (void)i; __VA_ARGS__ }

INLINE V rx_sum(V a, V b) { return a + b; }
INLINE V rx_max(V a, V b) { return SELECT((a > b) | (a != a), a, b); }
INLINE V rx_min(V a, V b) { return SELECT((a < b) | (a != a), a, b); }

/* When the input falls silent, states decay towards subnormal numbers, on which an x86 processor can be many times
 * slower. There, a call has it take them as zero. Anywhere else, such a state is rounded to zero as it is stored. */
#if LANES > 1 && defined(__x86_64__)
#define FLUSHING 0x8040u
#define flushed(x) (x)

/* Setting that mode costs a quarter of a small model's step. So one step of it looks first whether any number is so
 * small that a polynomial of it could be subnormal. */
INLINE int may_be_tiny(const float *p, int count)
{
    V found = K(0);
    if (count > 128) return 1;
    FOR_VECTORS(i, count,
        const VI size = TO_BITS(load(p + i, FLOAT32, 1, n)) & 0x7FFFFFFF;
        found = SELECT((size > 0) & (size < TO_BITS(K(1e-9f))), K(1), found);
    )
    FOLD_LANES(found, rx_sum);
    return first_lane(found) != 0;
}

INLINE unsigned start_flushing(int is_needed)
{
    const unsigned mode = is_needed ? __builtin_ia32_stmxcsr() : FLUSHING;
    if ((mode & FLUSHING) != FLUSHING) __builtin_ia32_ldmxcsr(mode | FLUSHING);
    return mode;
}

INLINE void stop_flushing(unsigned mode)
{
    if ((mode & FLUSHING) != FLUSHING) __builtin_ia32_ldmxcsr(mode);
}
#else
#define start_flushing(is_needed) 0u
#define stop_flushing(mode) (void)(mode)

INLINE V flushed(V x) { return SELECT((TO_BITS(x) & 0x7F800000) == 0, K(0), x); }
#endif
