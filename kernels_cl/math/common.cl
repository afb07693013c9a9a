// The common math functions of backends/ir/functions.py, for scalars and vectors. Every kernel is built with this file,
// so the rarer ones are in math/rounding.cl, math/angles.cl and math/special.cl.
//
// Where the host defines OWN_<NAME>, that function is computed here from plain float32 arithmetic: because the
// driver lacks it, or because it is faster inline than as a call into a CPU driver's library. The relative error
// is below 2e-6 wherever the result is a normal float.

#if BITS != 32
INLINE V rx_abs(V x) { return SELECT(x <= K(0), K(0) - x, x); }
#else
INLINE V rx_abs(V x) { return FROM_BITS(TO_BITS(x) & 0x7FFFFFFF); }

#define LN2_HIGH 0.693359375f  // few enough bits that its product with an exponent is exact
#define LN2_LOW -2.12194440e-4f

INLINE V limit(V x, float low, float high)  // lets a NaN through
{
#ifdef CLAMP
    return CLAMP(x, K(low), K(high));
#else
    x = SELECT(x < K(low), K(low), x);
    return SELECT(x > K(high), K(high), x);
#endif
}

// The nearest integer, for |x| < 2^22. Adding 1.5 * 2^23 leaves it in the low bits.
INLINE VI nearest(V x) { return TO_BITS(x + 12582912.0f) - 0x4B400000; }

INLINE V power_of_two(VI n) { return FROM_BITS((n + 127) << 23); }

// x * 2^n, in two halves so that n may pass the range of an exponent.
INLINE V scale(V x, VI n) { return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); }

INLINE V small_expm1(V r)  // for |r| <= ln(2) / 2
{
    return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)))));
}

// Writes e^x as 2^n * (1 + q), and returns q.
INLINE V split_exp(V x, VI *n)
{
    *n = nearest(x * 1.44269504f);
    const V k = TO_FLOAT(*n);
    return small_expm1((x - k * LN2_HIGH) - k * LN2_LOW);
}

// What follows is most of a gate's cost, so it takes as few instructions as it can.

// Writes e^x as power * e^r, with |r| <= ln(2) / 2, and returns r. For -87 < x < 89.
INLINE V reduce_exp(V x, V *power)
{
#if LANES > 1  // a GPU's compiler may cancel the addition against the subtraction
    const V shifted = x * 1.44269504f + 12583039.0f, k = shifted - 12583039.0f;  // as in `nearest`, plus 127
    *power = FROM_BITS(TO_BITS(shifted) << 23);
#else
    const VI n = nearest(x * 1.44269504f);
    const V k = TO_FLOAT(n);
    *power = power_of_two(n);
#endif
    return (x - k * LN2_HIGH) - k * LN2_LOW;
}

INLINE V expm1_ratio(V r)  // (e^r - 1) / r for such an r, by the polynomial with the least relative error, of 5e-7
{
    return 1.0f + r * (0.499994024f + r * (0.16666831f + r * (0.0418726082f + r * 0.00833807293f)));
}

INLINE V bounded_expm1(V x)  // for |x| < 87
{
    V power;
    const V r = reduce_exp(x, &power);
    return r * power * expm1_ratio(r) + (power - 1.0f);
}

// log((1 + s) / (1 - s)) - 2s, for |s| <= 1/3.
INLINE V log_ratio_rest(V s)
{
    const V z = s * s;
    return s * z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9 + z * (2.0f / 11 + z * (2.0f / 13))))));
}

// Writes a positive x as 2^e * m with m in [sqrt(1/2), sqrt(2)), and returns m.
INLINE V split_log(V x, V *e)
{
    const VI subnormal = x < K(1.17549435e-38f);
    const VI bits = TO_BITS(SELECT(subnormal, x * 8388608.0f, x));
    const VI n = (bits - 0x3F3504F3) >> 23;
    *e = TO_FLOAT(n) - SELECT(subnormal, K(23), K(0));
    return FROM_BITS(bits - (n << 23));
}

#endif
#if BITS

#if BITS == 32 && defined(OWN_EXP)
INLINE V rx_exp(V x)
{
    VI n;
    const V q = split_exp(limit(x, -104.0f, 89.0f), &n);
    return scale(1.0f + q, n);
}

INLINE V rx_sigmoid(V x)
{
    // One power of two is enough: where it overflows, the sigmoid is below every normal float.
    V power;
    const V r = reduce_exp(-limit(x, -88.7f, 80.0f), &power);
    return 1.0f / (1.0f + (1.0f + r * expm1_ratio(r)) * power);
}
#else
INLINE V rx_exp(V x) { return exp(x); }
INLINE V rx_sigmoid(V x) { return K(1) / (K(1) + exp(-x)); }
#endif

#if BITS == 32 && defined(OWN_EXPM1)
INLINE V rx_expm1(V x) { return SELECT(x > K(20), rx_exp(x), bounded_expm1(limit(x, -20.0f, 20.0f))); }
#else
INLINE V rx_expm1(V x) { return expm1(x); }
#endif

#if BITS == 32 && defined(OWN_TANH)
INLINE V rx_tanh(V x)
{
    // From e^2x - 1, which keeps its digits near zero where a difference of exponentials would not.
    const V e = bounded_expm1(limit(x + x, -20.0f, 20.0f));
    return e / (e + 2.0f);
}
#else
INLINE V rx_tanh(V x) { return tanh(x); }
#endif

#if BITS == 32 && defined(OWN_LOG)
INLINE V rx_log(V x)
{
    V e;
    const V m = split_log(x, &e), s = (m - 1.0f) / (m + 1.0f);
    const V y = e * LN2_HIGH + (e * LN2_LOW + log_ratio_rest(s) + (s + s));
    return SELECT(x > K(0), SELECT(x < K(INFINITY), y, x), SELECT(x == K(0), K(-INFINITY), K(NAN)));
}
#else
INLINE V rx_log(V x) { return log(x); }
#endif

INLINE V rx_softplus(V x)
{
    const V e = rx_exp(-rx_abs(x)), linear = SELECT(x < K(0), K(0), x);
#if BITS == 32 && defined(OWN_LOG1P)
    const V s = e / (2.0f + e);
    return linear + SELECT(e < K(1e-30f), e, log_ratio_rest(s) + (s + s));  // half of a tiny e may flush to zero
#else
    return linear + log1p(e);
#endif
}

#if BITS == 32 && defined(OWN_SQRT)
INLINE V rx_sqrt(V x)
{
    // Halving the exponent is a first guess, and each of Newton's steps doubles its digits.
    V y = FROM_BITS((TO_BITS(x) >> 1) + 0x1FBD1DF5);
    UNROLL for (int i = 0; i < 3; ++i) y = 0.5f * (y + x / y);
    return SELECT(x > K(0), SELECT(x < K(INFINITY), y, x), SELECT(x == K(0), x, K(NAN)));
}
#else
INLINE V rx_sqrt(V x) { return sqrt(x); }
#endif

#if BITS == 32 && defined(OWN_POW)
// The leading 12 bits, so that the product of two is exact.
INLINE V head(V x) { return FROM_BITS(TO_BITS(x) & ~0xFFF); }

// e^(y log x) for a positive, finite x. An error in the exponent grows a hundredfold, so it is held in two parts.
INLINE V positive_pow(V x, V y)
{
    V e;
    const V m = split_log(x, &e), s = (m - 1.0f) / (m + 1.0f);
    const V s_high = head(s), sum_high = head(m + 1.0f), sum_low = m - (sum_high - 1.0f);
    const V s_low = (((m - 1.0f) - s_high * sum_high) - s_high * sum_low) / (m + 1.0f);
    const V rest = e * LN2_LOW + (2.0f * s_low + log_ratio_rest(s));
    const V log_high = head(e * LN2_HIGH + 2.0f * s_high + rest);
    const V log_low = ((e * LN2_HIGH - log_high) + 2.0f * s_high) + rest;
    const V high = head(y) * log_high, low = (y - head(y)) * log_high + y * log_low;
    const VI n = nearest(limit(high + low, -110.0f, 100.0f) * 1.44269504f);
    const V k = TO_FLOAT(n);
    return scale(1.0f + small_expm1(((high - k * LN2_HIGH) - k * LN2_LOW) + low), n);
}

INLINE V rx_pow(V x, V y)
{
    const V base = rx_abs(x), size = rx_abs(y), rough = y * rx_log(base);
    V result = SELECT(rough > K(89), K(INFINITY), SELECT(rough < K(-104), K(0), positive_pow(base, y)));
    result = SELECT(base == K(1), K(1), SELECT(rough != rough, rough, result));

    // From 2^23 on every float is whole, and below that adding 2^23 rounds it. Its last bit is then its parity.
    const VI rounded = TO_BITS(SELECT(size < K(8388608), size + 8388608.0f, size));
    const VI whole = (size >= K(8388608)) | (TO_FLOAT(rounded & 0x7FFFFF) == size);
    const VI odd = whole & (size < K(16777216)) & ((rounded & 1) != 0);
    result = SELECT(odd & (TO_BITS(x) < 0), -result, result);
    result = SELECT(whole | (x >= K(0)) | (x == K(-INFINITY)), result, K(NAN));
    return SELECT(y == K(0), K(1), result);
}
#else
INLINE V rx_pow(V x, V y) { return pow(x, y); }
#endif

#endif
