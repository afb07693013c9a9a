// What kernels_cl/gpu/wmma.cl asks of tensor cores. As on a card, a thread has only its part of a fragment, in an
// order that a kernel must not rely on, and a warp has to do each operation together.

void __syncwarp();

namespace wmma {

struct Registers { unsigned words[4]; };

inline unsigned lane() { return threadIdx.x % 32; }
inline int position(int lane, int word) { return (4 * lane + word) * 37 % 128; }  // in a fragment of 16 x 8 words

inline void check(const void *address, int pitch, int alignment_words)
{
    if ((unsigned long)address % 32 || pitch % alignment_words) __builtin_trap();
}

template <int VALUES> float word_of(const float *values)
{
    unsigned word = 0;
    for (int i = 0; i < VALUES; ++i) {
        const unsigned bits = values[i] == values[i] ? __float_as_int(values[i]) : 0x7FC00000;
        if (VALUES == 2) word |= (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16 * i;
        else word = (bits + 0x1000) & ~0x1FFFu;
    }
    return __int_as_float(word);
}

template <int VALUES> float value(unsigned word, int i)
{
    return __int_as_float(VALUES == 2 ? word >> 16 * i << 16 : word);
}

template <class Quad> Quad read(const float *from, int pitch)
{
    check(from, pitch, 4);
    __syncwarp();
    Registers registers;
    for (int i = 0; i < 4; ++i) {
        registers.words[i] = __float_as_int(from[position(lane(), i) / 8 * pitch + position(lane(), i) % 8]);
    }
    return __builtin_bit_cast(Quad, registers);
}

// A thread's sums are half a column. Warps take turns, and within one nobody is more than one mma ahead.
template <int VALUES, class Quad> void add(float *sums, const Quad left, const Quad right)
{
    static unsigned fragments[2][2][128], turns[32];
    auto &operands = fragments[turns[lane()]++ % 2];
    for (int i = 0; i < 4; ++i) {
        operands[0][position(lane(), i)] = __builtin_bit_cast(Registers, left).words[i];
        operands[1][position(lane(), i)] = __builtin_bit_cast(Registers, right).words[i];
    }
    __syncwarp();
    for (int i = 0; i < 8; ++i) {
        const unsigned *const row = operands[0] + 8 * (2 * i + lane() % 2);
        const unsigned *const column = operands[1] + 8 * (lane() / 2);
        for (int k = 0; k < 8 * VALUES; ++k) {
            sums[i] += value<VALUES>(row[k / VALUES], k % VALUES) * value<VALUES>(column[k / VALUES], k % VALUES);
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

#define word_of wmma::word_of<WORD_VALUES>
#define load_left wmma::read<Quad>
#define load_right wmma::read<Quad>
#define mma(sums, left, right) wmma::add<WORD_VALUES>((sums).part, left, right)
#define store_sums(sums, to, pitch) wmma::write((sums).part, to, pitch)
