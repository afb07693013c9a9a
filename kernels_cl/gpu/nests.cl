// What a loop's nests share, in any strategy. A row's nests are split between `parts` blocks, and this block has the
// `part`-th share of each one's outputs.

// LLVM may find a nest's index by adding integers of two or three bits, which Oclgrind 21.10 then fails to wrap.
#ifdef OCLGRIND
#pragma clang optimize off
#endif

// p[offset + index * stride], or zero if the index is out of bounds.
#define IN_BOUNDS(index, size) ((index) >= 0 && (index) < (size))
#define GATHER(p, offset, index, size, stride) \
    (IN_BOUNDS(index, size) ? (p)[(offset) + (IN_BOUNDS(index, size) ? (int)(index) : 0) * (stride)] : K(0))

// n / size, for a size that comes at run time. The host gives its reciprocal as a multiplier and a shift.
#define DIVIDE(n, multiplier, shift) ((int)(MUL_HI(2u * (unsigned int)(n), (unsigned int)(multiplier)) >> (shift)))

// Attention takes a tanh for every element of its memory. This one has no branch, so a batch of them can overlap.
#if defined(QUICK_EXP) && BITS == 32
INLINE real quick_tanh(const real x)
{
    const real s = x * x, series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
    const real from_exp = 1.0f - QUICK_DIVIDE(2.0f, QUICK_EXP(x + x) + 1.0f);  // which loses its digits near zero
    return s < 0.09f ? series : from_exp;
}
#define rx_tanh quick_tanh
#endif
