// The macros of opencl.cl, in the C of gcc and clang, without any header. A work-group is one work-item, and the host
// gives the kernel two more parameters: ITEM and ITEMS.

#define KERNEL static inline void
#define GLOBAL
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#ifndef __clang__
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef unsigned char uchar;
typedef __SIZE_TYPE__ size_t;
typedef REAL real;
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

// An argument, as backends/cpu/pool.c hands it over.
typedef union {
    long integer;
    double number;
    void *pointer;
} Word;

#if BITS == 32
#define LIBM(name) __builtin_##name##f
#else
#define LIBM(name) __builtin_##name
#endif

#if LANES == 1

typedef REAL V;
typedef int VI;
#define TO_BITS(x) ((union { float from; int to; }){x}.to)
#define FROM_BITS(x) ((union { int from; float to; }){x}.to)
#define TO_FLOAT(x) ((float)(x))
#define SPLAT(x) (x)
#define SELECT(condition, a, b) ((V[]){b, a}[!!(condition)])  // with no branch, which a mask would send either way
#define TRUTH(condition) ((V)!!(condition))
#define BY_LANE(name, x) LIBM(name)(x)
#define pow(x, y) LIBM(pow)(x, y)

#else

typedef REAL V __attribute__((vector_size(LANES * sizeof(REAL))));
#if BITS == 32
typedef int VI __attribute__((vector_size(sizeof(V))));
#else
typedef long VI __attribute__((vector_size(sizeof(V))));
#endif
#define TO_BITS(x) ((VI)(x))
#define FROM_BITS(x) ((V)(x))
#define TO_FLOAT(x) __builtin_convertvector(x, V)
#define SPLAT(x) ((x) - (V){0})  // unlike a sum, it keeps the sign of a zero
#define first_lane(v) ((v)[0])

#define TRUTH(condition) SELECT(condition, K(1), K(0))
#define SELECT select_lanes
INLINE V select_lanes(VI mask, V a, V b) { return (V)((mask & (VI)a) | (~mask & (VI)b)); }

#if BITS == 32 && defined(__AVX__) && !defined(__clang__)
// gcc would take six instructions for this. Of a NaN and a bound, each gives the operand that is named first here.
#define CLAMP clamp_lanes
INLINE V clamp_lanes(V x, V low, V high)
{
    __asm__("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(low));
    __asm__("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(high));
    return x;
}
#endif

#define EVERY_OTHER_2(i) i, i + 2
#define EVERY_OTHER_4(i) EVERY_OTHER_2(i), EVERY_OTHER_2(i + 4)
#define EVERY_OTHER_8(i) EVERY_OTHER_4(i), EVERY_OTHER_4(i + 8)
#define EVERY_OTHER_16(i) EVERY_OTHER_8(i), EVERY_OTHER_8(i + 16)
#define PASTE(a, b) a##b
#define EVERY_OTHER(lanes, i) PASTE(EVERY_OTHER_, lanes)(i)
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (VI){__VA_ARGS__})
#endif
#define EVENS(a, b) SHUFFLE(a, b, EVERY_OTHER(LANES, 0))
#define ODDS(a, b) SHUFFLE(a, b, EVERY_OTHER(LANES, 1))

// C's functions take one number at a time. A compiler joins the square roots into one instruction again.
#define BY_LANE(name, x) ({ V all = (x); for (int i = 0; i < LANES; ++i) all[i] = LIBM(name)(all[i]); all; })
#define pow(x, y) ({ V all = (x); for (int i = 0; i < LANES; ++i) all[i] = LIBM(pow)(all[i], (y)[i]); all; })

#endif

#define atan(x) BY_LANE(atan, x)
#define cos(x) BY_LANE(cos, x)
#define erf(x) BY_LANE(erf, x)
#define exp(x) BY_LANE(exp, x)
#define expm1(x) BY_LANE(expm1, x)
#define floor(x) BY_LANE(floor, x)
#define lgamma(x) BY_LANE(lgamma, x)
#define log(x) BY_LANE(log, x)
#define log1p(x) BY_LANE(log1p, x)
#define log2(x) BY_LANE(log2, x)
#define rint(x) BY_LANE(rint, x)
#define sin(x) BY_LANE(sin, x)
#define sqrt(x) BY_LANE(sqrt, x)
#define tanh(x) BY_LANE(tanh, x)

// Flags between work-items. What was written before `publish` can be read after `await`.
int sched_yield(void);

INLINE int advance(volatile int *flag, int to)
{
    int from = to - 1;
    return __atomic_compare_exchange_n(flag, &from, to, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

INLINE void publish(volatile int *flag, int value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

INLINE void await(volatile int *flag, int value)
{
    for (unsigned int spins = 1; __atomic_load_n(flag, __ATOMIC_ACQUIRE) < value; ++spins) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins % 2048 == 0) sched_yield();  // the other may be waiting for this very core
    }
}
