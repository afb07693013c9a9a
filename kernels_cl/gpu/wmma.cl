// NVIDIA's tensor cores, from sm_80 on. These are the `wmma` instructions that <mma.h> gives, which NVRTC lacks.
//
// Factors are made of 32-bit words, each with WORD_TERMS terms: two of bfloat16, or one of TF32. Words are only moved
// about as if they were floats. A fragment is 16 lines of 8 words: the rows of a left factor, or the columns of a
// right one. It is spread over the 32 items of a warp, a Quad to each, in an order that only the card knows.

#define WARP 32
#define FRAGMENT_LINES 16
#define FRAGMENT_WORDS 8

struct Sums { float part[8]; };  // an item's share of 16 x 16

#ifdef __CUDA_ARCH__

#if WORD_TERMS == 2
#define WMMA_SHAPE "m16n16k16"
#define WMMA_TYPE "bf16"
#else
#define WMMA_SHAPE "m16n16k8"
#define WMMA_TYPE "tf32"
#endif

INLINE float word_of(const float *terms)
{
    int word;
#if WORD_TERMS == 2
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(terms[1]), "f"(terms[0]));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(terms[0]));
#endif
    return FROM_BITS(word);
}

// All the items of a warp call each of these together. An address is in local memory and a multiple of 32 bytes, and
// lines are `pitch` words apart.
#define LOCAL_ADDRESS(p) "r"((unsigned int)__cvta_generic_to_shared(p))
#define DEFINE_LOAD(name, factor, layout) \
    INLINE Quad name(const float *from, const int pitch) \
    { \
        int x, y, z, w; \
        asm volatile("wmma.load." factor ".sync.aligned." layout "." WMMA_SHAPE ".shared." WMMA_TYPE \
                     " {%0, %1, %2, %3}, [%4], %5;" \
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : LOCAL_ADDRESS(from), "r"(pitch * WORD_TERMS) : "memory"); \
        return {FROM_BITS(x), FROM_BITS(y), FROM_BITS(z), FROM_BITS(w)}; \
    }
DEFINE_LOAD(load_left, "a", "row")
DEFINE_LOAD(load_right, "b", "col")

#define WORDS(quad) "r"(TO_BITS(quad.x)), "r"(TO_BITS(quad.y)), "r"(TO_BITS(quad.z)), "r"(TO_BITS(quad.w))
#define PARTS(as, p) as(p[0]), as(p[1]), as(p[2]), as(p[3]), as(p[4]), as(p[5]), as(p[6]), as(p[7])
#define SUMS "{%0, %1, %2, %3, %4, %5, %6, %7}"

INLINE void add_product(Sums &sums, const Quad left, const Quad right)
{
    asm volatile("wmma.mma.sync.aligned.row.col." WMMA_SHAPE ".f32." WMMA_TYPE "." WMMA_TYPE ".f32 "
                 SUMS ", {%8, %9, %10, %11}, {%12, %13, %14, %15}, " SUMS ";"
                 : PARTS("+f", sums.part) : WORDS(left), WORDS(right));
}

INLINE void store_sums(const Sums &sums, float *to, const int pitch)
{
    asm volatile("wmma.store.d.sync.aligned.row." WMMA_SHAPE ".shared.f32 [%8], " SUMS ", %9;"
                 : : PARTS("f", sums.part), LOCAL_ADDRESS(to), "r"(pitch) : "memory");
}

#undef WORDS
#undef PARTS
#undef SUMS

#endif

// A time loop's left factor lies in `staged` as (runs, ROWS, RUN_PITCH): a run has RUN_WORDS words of each row, and a
// gap that puts the rows on different banks. With under 16 rows, a fragment takes its other lines from later runs.
#define STAGED_WORD(row, word) (((word) / RUN_WORDS * ROWS + (row)) * RUN_PITCH + (word) % RUN_WORDS)

// Adds the warp's q-th fragment, whose weights are `stride` apart.
#define ADD_FRAGMENT(q, weights, stride) \
    if (FRAGMENTS % SLICES == 0 || (q) < FRAGMENTS / SLICES || slice < FRAGMENTS % SLICES) { \
        const unsigned int word = ((q) * SLICES + slice) * FRAGMENT_WORDS; \
        const Quad left = load_left(staged + STAGED_WORD(0, word), RUN_PITCH); \
        UNROLL for (int c = 0; c < ITEM_COLUMNS; ++c) add_product(sums[c], left, (weights)[c * (stride)]); \
    }
