// What kernels_cl/gpu/wmma.cl asks of tensor cores. As on a card, a thread has only its share of a fragment, in an
// order that a kernel must not rely on, and a warp has to do each operation together.

void __syncwarp();

namespace wmma {

struct Share { unsigned words[4]; };

inline unsigned lane() { return threadIdx.x % 32; }
inline int place(int lane, int word) { return (4 * lane + word) * 37 % 128; }  // in a fragment of 16 x 8 words

inline void check(const void *address, int pitch, int share_words)
{
    if ((unsigned long)address % 32 || pitch % share_words) __builtin_trap();
}

template <int TERMS> float word_of(const float *terms)
{
    unsigned word = 0;
    for (int i = 0; i < TERMS; ++i) {
        const unsigned bits = terms[i] == terms[i] ? __float_as_int(terms[i]) : 0x7FC00000;
        if (TERMS == 2) word |= (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16 * i;
        else word = (bits + 0x1000) & ~0x1FFFu;
    }
    return __int_as_float(word);
}

template <int TERMS> float term(unsigned word, int i)
{
    return __int_as_float(TERMS == 2 ? word >> 16 * i << 16 : word);
}

template <class Quad> Quad read(const float *from, int pitch)
{
    check(from, pitch, 4);
    __syncwarp();
    Share share;
    for (int i = 0; i < 4; ++i) {
        share.words[i] = __float_as_int(from[place(lane(), i) / 8 * pitch + place(lane(), i) % 8]);
    }
    return __builtin_bit_cast(Quad, share);
}

// A thread's sums are half a column. Warps take turns, and within one nobody is more than a product ahead.
template <int TERMS, class Quad> void add(float *sums, const Quad left, const Quad right)
{
    static unsigned fragments[2][2][128], turns[32];
    auto &factors = fragments[turns[lane()]++ % 2];
    for (int i = 0; i < 4; ++i) {
        factors[0][place(lane(), i)] = __builtin_bit_cast(Share, left).words[i];
        factors[1][place(lane(), i)] = __builtin_bit_cast(Share, right).words[i];
    }
    __syncwarp();
    for (int i = 0; i < 8; ++i) {
        const unsigned *const row = factors[0] + 8 * (2 * i + lane() % 2);
        const unsigned *const column = factors[1] + 8 * (lane() / 2);
        for (int k = 0; k < 8 * TERMS; ++k) {
            sums[i] += term<TERMS>(row[k / TERMS], k % TERMS) * term<TERMS>(column[k / TERMS], k % TERMS);
        }
    }
}

inline void write(const float *sums, float *to, int pitch)
{
    check(to, pitch, 8);
    __syncwarp();
    for (int i = 0; i < 8; ++i) to[(2 * i + lane() % 2) * pitch + lane() / 2] = sums[i];
}

}  // namespace wmma

#define word_of wmma::word_of<WORD_TERMS>
#define load_left wmma::read<Quad>
#define load_right wmma::read<Quad>
#define add_product(sums, left, right) wmma::add<WORD_TERMS>((sums).part, left, right)
#define store_sums(sums, to, pitch) wmma::write((sums).part, to, pitch)
