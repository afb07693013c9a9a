// Sines, cosines and arc tangents.

#if BITS == 32

#define HALF_PI 1.57079633f
#define FAR 8192.0f  // below it, a number of quarter turns times 11 bits of pi / 2 is exact

INLINE unsigned int word_of_two_over_pi(int i)  // 32 bits each, of which word 0 lies before the point
{
    return i == 0 ? 0 : i == 1 ? 0xA2F9836Eu : i == 2 ? 0x4E441529u : i == 3 ? 0xFC2757D1u
         : i == 4 ? 0xF534DDC0u : i == 5 ? 0xDB629599u : i == 6 ? 0x3C439041u : 0xFE5163ABu;
}

INLINE unsigned long bits_of_two_over_pi(int first)  // 32 of them
{
    const unsigned int high = word_of_two_over_pi(first >> 5), low = word_of_two_over_pi((first >> 5) + 1);
    return high << (first & 31) | low >> 1 >> (31 - (first & 31));
}

// Payne and Hanek's reduction of the positive float with these bits. Returns what is left beyond its quarter turns.
// Of 2 / pi, only 96 bits matter: the earlier ones add whole turns, and the later ones too little.
INLINE float beyond_far_quarters(int bits, int *quarters)
{
    const unsigned long digits = (bits & 0x7FFFFF) | 0x800000;
    const int first = (bits >> 23) - 120;
    const unsigned long turns = (digits * bits_of_two_over_pi(first) << 32) + digits * bits_of_two_over_pi(first + 32)
                              + (digits * bits_of_two_over_pi(first + 64) >> 32);  // in units of 2^-64
    *quarters = (int)(((turns >> 61) + 1) >> 1);
    return (float)(long)(turns << 2) * (HALF_PI / 4294967296.0f / 4294967296.0f);
}

#if LANES == 1
#define reduce_far(size, rest, quarters) (*(rest) = beyond_far_quarters(TO_BITS(size), quarters))
#else
NOINLINE void reduce_far(V size, V *rest, VI *quarters)
{
    union { VI vector; int lanes[LANES]; } bits = {TO_BITS(size)}, counts = {*quarters};
    Lanes sizes = {size}, rests = {*rest};
    for (int i = 0; i < LANES; ++i) {
        if (sizes.lanes[i] >= FAR) rests.lanes[i] = beyond_far_quarters(bits.lanes[i], counts.lanes + i);
    }
    *rest = rests.vector, *quarters = counts.vector;
}
#endif

// sin(size + ahead * pi / 2), for a size that is not negative.
INLINE V turned_sine(V size, int ahead)
{
    VI quarters = nearest(size * 0.636619772f);
    const V n = TO_FLOAT(quarters);
    V r = (((size - n * 1.5703125f) - n * 4.83751297e-4f) - n * 7.54953362e-8f) - n * 2.56334407e-12f;
    if (rx_any(TRUTH(size >= K(FAR)))) reduce_far(size, &r, &quarters);
    quarters += ahead;

    const V z = r * r;
    const V sine = r - r * z * (1.0f / 6 - z * (1.0f / 120 - z * (1.0f / 5040 - z * (1.0f / 362880))));
    const V cosine = 1.0f - z * (0.5f - z * (1.0f / 24 - z * (1.0f / 720 - z * (1.0f / 40320))));
    const V y = SELECT((quarters & 1) != 0, cosine, sine);
    return SELECT(size < K(INFINITY), SELECT((quarters & 2) != 0, -y, y), K(NAN));
}

INLINE V rx_sin(V x)
{
    const V y = turned_sine(rx_abs(x), 0);
    return SELECT(x < K(0), -y, y);
}

INLINE V rx_cos(V x) { return turned_sine(rx_abs(x), 1); }

INLINE V rx_atan(V x)
{
    // t is the tangent of the angle from the nearest of 0, pi / 4 and pi / 2.
    const V size = rx_abs(x);
    const VI steep = size > K(2.41421356f), flat = size < K(0.414213562f);
    const V t = SELECT(flat, size, SELECT(steep, K(-1), size - 1.0f) / SELECT(steep, size, size + 1.0f)), z = t * t;
    const V rest = 1.0f / 9 - z * (1.0f / 11 - z * (1.0f / 13 - z * (1.0f / 15)));
    const V angle = t - t * z * (1.0f / 3 - z * (1.0f / 5 - z * (1.0f / 7 - z * rest)));
    const V y = angle + SELECT(flat, K(0), SELECT(steep, K(HALF_PI), K(HALF_PI / 2)));
    return SELECT(x < K(0), -y, y);
}

#else
INLINE V rx_sin(V x) { return sin(x); }
INLINE V rx_cos(V x) { return cos(x); }
INLINE V rx_atan(V x) { return atan(x); }
#endif
