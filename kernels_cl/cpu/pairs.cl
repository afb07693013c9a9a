// A CPU's matmul reads its operands in words, each of PACKING elements along the inner dimension. With 1, a word is a
// `real`. With 2, it is a pair of bfloat16 with the earlier one in its low half, and one instruction multiplies and
// adds both. Pairs are only moved as if they were floats. The host defines PAIRS_ON_X86 or PAIRS_ON_ARM.

#if PACKING == 1

#define MULTIPLY_ADD(sum, a, b) sum += (a) * (b)

// Word k of n columns, whose elements are `down` apart, and are `depth` in all.
#define load_words(p, down, across, k, depth, n) load_strided((p) + (k) * (down), across, n)
// The words of the first n <= PACKING * LANES elements of a dense row.
#define load_run(p, n) load(p, n)

#else

#if defined(PAIRS_ON_X86)

#define MULTIPLY_ADD(sum, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INLINE V pack_adjacent(V first, V second)
{
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
}

INLINE V pack_interleaved(V low, V high)
{
    const VI lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    V words = pack_adjacent(low, high);
    __asm__("vpermw %0, %1, %0" : "+v"(words) : "v"(lane | (lane + 16) << 16));
    return words;
}

#elif defined(PAIRS_ON_ARM)

#define MULTIPLY_ADD(sum, a, b) __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b))

INLINE V pack_adjacent(V first, V second)
{
    __asm__("bfcvtn %0.4h, %0.4s" : "+w"(first));
    __asm__("bfcvtn2 %0.8h, %1.4s" : "+w"(first) : "w"(second));
    return first;
}

INLINE V pack_interleaved(V low, V high)
{
    V words = pack_adjacent(low, low);
    __asm__("zip1 %0.8h, %0.8h, %1.8h" : "+w"(words) : "w"(pack_adjacent(high, high)));
    return words;
}

#else  // The same in plain arithmetic, which gains nothing, and lets any processor test the rest.

#define HIGH_HALF(bits) ((bits) & -65536)
#define MULTIPLY_ADD(sum, a, b) \
    sum += FROM_BITS(TO_BITS(a) << 16) * FROM_BITS(TO_BITS(b) << 16) \
         + FROM_BITS(HIGH_HALF(TO_BITS(a))) * FROM_BITS(HIGH_HALF(TO_BITS(b)))

INLINE VI nearest_even(V x)
{
    const VI bits = TO_BITS(x), rounded = bits + (32767 + (bits >> 16 & 1));
    return HIGH_HALF(TO_BITS(SELECT(x != x, FROM_BITS(bits | 1 << 22), FROM_BITS(rounded))));
}

INLINE V pack_interleaved(V low, V high) { return FROM_BITS((nearest_even(low) >> 16 & 65535) | nearest_even(high)); }
INLINE V pack_adjacent(V first, V second) { return pack_interleaved(EVENS(first, second), ODDS(first, second)); }

#endif

// An odd depth ends with a zero in both operands.
INLINE V load_words(GLOBAL const real *p, int down, int across, int k, int depth, int n)
{
    p += 2 * k * down;
    return pack_interleaved(load_strided(p, across, n), 2 * k + 1 < depth ? load_strided(p + down, across, n) : K(0));
}

INLINE V load_run(GLOBAL const real *p, int n)
{
    return pack_adjacent(load(p, MIN(n, LANES)), n > LANES ? load(p + LANES, n - LANES) : K(0));
}

// Rounds dense rows of `depth` elements. Each row of `to` has room for whole vectors.
NOINLINE void pair_rows(GLOBAL const real *from, int from_row, int rows, int depth, GLOBAL real *to, int to_row)
{
    for (int r = 0; r < rows; ++r, from += from_row, to += to_row) {
        int k = 0;
        for (; k + 2 * LANES <= depth; k += 2 * LANES) WHOLE(to + k / 2) = load_run(from + k, 2 * LANES);
        if (k < depth) WHOLE(to + k / 2) = load_run(from + k, depth - k);
    }
}

#endif
