// NVIDIA's tensor cores, from sm_80 on. These are the `wmma` instructions that <mma.h> gives, which NVRTC lacks.
//
// Operands are made of 32-bit words, each holding WORD_VALUES values: two of bfloat16, or one of TF32. Words are typed
// as floats, but only copied. A fragment is 16 lines of 8 words: the rows of a left operand, or the columns of a right
// one. It is spread over the 32 threads of a warp, a Quad to each, in an order that NVIDIA does not specify.

#define WARP 32
#define FRAGMENT_LINES 16
#define FRAGMENT_WORDS 8

struct Sums { float part[8]; };  // a thread's part of a 16 x 16 accumulator

#ifdef __CUDA_ARCH__

#if WORD_VALUES == 2
#define WMMA_SHAPE "m16n16k16"
#define WMMA_TYPE "bf16"
#else
#define WMMA_SHAPE "m16n16k8"
#define WMMA_TYPE "tf32"
#endif

INLINE float word_of(const float *values)
{
    int word;
#if WORD_VALUES == 2
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(values[0]));
#endif
    return FROM_BITS(word);
}

// All the threads of a warp call each of these together. An address is in shared memory and a multiple of 32 bytes,
// and lines are `pitch` words apart.
#define LOCAL_ADDRESS(p) "r"((unsigned int)__cvta_generic_to_shared(p))
#define DEFINE_LOAD(name, operand, layout) \
    INLINE Quad name(const float *from, const int pitch) \
    { \
        int x, y, z, w; \
        asm volatile("wmma.load." operand ".sync.aligned." layout "." WMMA_SHAPE ".shared." WMMA_TYPE \
                     " {%0, %1, %2, %3}, [%4], %5;" \
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : LOCAL_ADDRESS(from), "r"(pitch * WORD_VALUES) : "memory"); \
        return {FROM_BITS(x), FROM_BITS(y), FROM_BITS(z), FROM_BITS(w)}; \
    }
DEFINE_LOAD(load_left, "a", "row")
DEFINE_LOAD(load_right, "b", "col")

#define WORDS(quad) "r"(TO_BITS(quad.x)), "r"(TO_BITS(quad.y)), "r"(TO_BITS(quad.z)), "r"(TO_BITS(quad.w))
#define PARTS(as, p) as(p[0]), as(p[1]), as(p[2]), as(p[3]), as(p[4]), as(p[5]), as(p[6]), as(p[7])
#define SUMS "{%0, %1, %2, %3, %4, %5, %6, %7}"

INLINE void mma(Sums &sums, const Quad left, const Quad right)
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

// `left_tile` has the shape (panels, ROWS, PANEL_PITCH). A panel has PANEL_WORDS words of each row, and padding that
// avoids bank conflicts. With under 16 rows, a fragment's other lines come from later panels.
#define LEFT_WORD(row, word) (((word) / PANEL_WORDS * ROWS + (row)) * PANEL_PITCH + (word) % PANEL_WORDS)

// Adds the warp's q-th fragment, whose weights are `stride` apart.
#define ADD_FRAGMENT(q, weights, stride) \
    if (FRAGMENTS % SLICES == 0 || (q) < FRAGMENTS / SLICES || slice < FRAGMENTS % SLICES) { \
        const unsigned int word = ((q) * SLICES + slice) * FRAGMENT_WORDS; \
        const Quad left = load_left(left_tile + LEFT_WORD(0, word), PANEL_PITCH); \
        UNROLL for (int c = 0; c < THREAD_COLUMNS; ++c) mma(sums[c], left, (weights)[c * (stride)]); \
    }
