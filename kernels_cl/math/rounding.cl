// Whole numbers and remainders. Like angles.cl and special.cl, it follows common.cl in the kernels that call it.
// In float32 the three never ask a driver: Mesa's own take seconds to build, and its lgamma is inexact.

INLINE int rx_any(V truths)
{
    FOLD_LANES(truths, rx_sum);
    return first_lane(truths) != 0;
}

#if BITS == 32

INLINE V rx_round(V x)
{
    // From 2^23 on every float is whole, and below that adding 2^23 rounds it.
    const V size = rx_abs(x), whole = TO_FLOAT(TO_BITS(size + 8388608.0f) - 0x4B000000);
    return SELECT(size < K(8388608), SELECT(x < K(0), -whole, whole), x);
}

INLINE V rx_floor(V x)
{
    const V whole = rx_round(x);
    return whole - TRUTH(whole > x);
}

// Long division, which is exact. Each turn takes off the largest b * 2^k that fits, and so at least one bit.
INLINE V rx_fmod(V a, V b)
{
    const V divisor = rx_abs(b);
    V rest = SELECT((rx_abs(a) < K(INFINITY)) & (divisor > K(0)), rx_abs(a), K(NAN));
    for (int turn = 0; turn < 256 && rx_any(TRUTH(rest >= divisor)); ++turn) {
        const V aligned = FROM_BITS((TO_BITS(rest) & 0x7F800000) | (TO_BITS(divisor) & 0x7FFFFF));
        rest = SELECT(rest >= divisor, rest - SELECT(aligned > rest, 0.5f * aligned, aligned), rest);
    }
    return SELECT(a < K(0), -rest, rest);
}

#elif BITS
INLINE V rx_round(V x) { return rint(x); }
INLINE V rx_floor(V x) { return floor(x); }

// PoCL's fmod is sometimes wrong. This too is exact: b is doubled for as long as it fits, and then halved again.
INLINE V rx_fmod(V a, V b)
{
    const V divisor = rx_abs(b);
    V rest = SELECT((rx_abs(a) < K(INFINITY)) & (divisor > K(0)), rx_abs(a), K(NAN)), part = divisor;
    while (rx_any(TRUTH(part + part <= rest))) part = SELECT(part + part <= rest, part + part, part);
    for (int turn = 0; turn < 2100 && rx_any(TRUTH(rest >= divisor)); ++turn, part *= K(0.5)) {
        rest = SELECT((rest >= part) & (rest >= divisor), rest - part, rest);
    }
    return SELECT(a < K(0), -rest, rest);
}

#else
// A processor traps on a divisor of 0, and on -1 under the least integer.
INLINE V rx_fmod(V a, V b) { return a % (b == 0 || b == -1 ? 1 : b); }
#endif

// C's remainder has the sign of the dividend, and Python's that of the divisor.
#define SIGNS_DIFFER(rest, b) (((rest < K(0)) & (b > K(0))) | ((rest > K(0)) & (b < K(0))))

INLINE V rx_remainder(V a, V b)
{
    const V rest = rx_fmod(a, b);
    return SELECT(SIGNS_DIFFER(rest, b), rest + b, rest);
}

INLINE V rx_floor_divide(V a, V b)
{
    const V rest = rx_fmod(a, b), too_high = TRUTH(SIGNS_DIFFER(rest, b));
#if BITS
    return SELECT(b == K(0), a / b, rx_round((a - rest) / b) - too_high);
#else
    return b == 0 || b == -1 ? a * b : a / (b == 0 || b == -1 ? 1 : b) - too_high;
#endif
}
