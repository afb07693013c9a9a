// log(1 + x), log2, the error function and the gamma function's logarithm. The polynomials are least-squares fits.

#if BITS == 32 && defined(OWN_LOG1P)
INLINE V rx_log1p(V x)
{
    const V s = x / (2.0f + x), near = SELECT(rx_abs(x) < K(1e-30f), x, log_ratio_rest(s) + (s + s));
    return SELECT((x > K(-0.5f)) & (x < K(1)), near, rx_log(1.0f + x));
}
#else
INLINE V rx_log1p(V x) { return log1p(x); }
#endif

#if BITS == 32

INLINE V rx_log2(V x)
{
    V e;
    const V m = split_log(x, &e), s = (m - 1.0f) / (m + 1.0f);
    const V y = e + (log_ratio_rest(s) + (s + s)) * 1.44269504f;
    return SELECT(x > K(0), SELECT(x < K(INFINITY), y, x), SELECT(x == K(0), K(-INFINITY), K(NAN)));
}

INLINE V rx_erf(V x)
{
    const V size = limit(rx_abs(x), 0.0f, 4.0f), z = size * size, t = 1.0f / size;
    const V cubic = -0.026856054f + z * (0.00519292233f + z * (-0.000805338507f + z * 8.00548049e-5f));
    const V near = size * (1.12837917f + z * (-0.376126297f + z * (0.112836343f + z * cubic)));
    const V rest = -0.143283466f + t * (-0.106826736f + t * (0.0992659812f + t * -0.0251284766f));
    const V far = 1.0f - rx_exp(-z) * (-0.0052514792f + t * (0.608807416f + t * rest));
    const V y = SELECT(size < K(1), near, far);
    return SELECT(x < K(0), -y, y);
}

INLINE V positive_lgamma(V x)
{
    // Below 8, gamma(x + 1) = x gamma(x) leads to 2 + z, with |z| <= 1/2.
    const V whole = rx_round(x), z = x - whole;
    V factors = SELECT(whole == K(0), x * (1.0f + x), SELECT(whole == K(1), x, K(1)));
    UNROLL for (int k = 2; k < 8; ++k) factors *= SELECT(whole > K(k), z + K(k), K(1));
    const V logarithm = rx_log(SELECT(x < K(8), factors, x));
    const V rest = -0.00736633967f + z * (0.00287882419f + z * (-0.00131278465f + z * 0.000570354182f));
    const V at_two = z * (0.422784343f + z * (0.322467018f + z * (-0.0673532733f + z * (0.0205816309f + z * rest))));

    const V t = 1.0f / x, stirling = (x - 0.5f) * (logarithm - 1.0f) + 0.418938533f + t * (1.0f / 12 - t * t / 360);
    return SELECT(x < K(8), at_two + SELECT(whole < K(2), -logarithm, logarithm), stirling);
}

// Between the negative integers it has zeros, near which only the absolute error is small.
INLINE V rx_lgamma(V x)
{
    // gamma(x) gamma(1 - x) = pi / sin(pi x)
    const V y = positive_lgamma(SELECT(x < K(0), 1.0f - x, x));
    const V reflected = -rx_log(rx_sin(2 * HALF_PI * rx_abs(x - rx_round(x))) / (2 * HALF_PI)) - y;
    const VI pole = (x <= K(0)) & (x == rx_round(x));
    return SELECT(pole, K(INFINITY), SELECT(x < K(0), reflected, y));
}

#else
INLINE V rx_log2(V x) { return log2(x); }
INLINE V rx_erf(V x) { return erf(x); }
INLINE V rx_lgamma(V x) { return lgamma(x); }
#endif
