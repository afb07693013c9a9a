// Uniform noise from a counter-based generator: each element is a hash of the key, its row's id and its column.
// So it is the same on every device and path. backends/numpy/device.py has the same arithmetic.

INLINE unsigned int mix_bits(unsigned int x)  // with the constants of Chris Wellons's lowbias32
{
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
}

KERNEL uniform_noise(TASK_PARAMETERS, const int span, const int width,
                     GLOBAL const int *key,  // its low half, then its high one
                     GLOBAL const int *ids,  // (rows,)
                     GLOBAL real *noise)     // (rows, width)
{
    const int spans = CEIL_DIV(width, span);
    FOR_EACH_TASK(task) {
        const int row = task / spans, begin = task % spans * span, end = begin + MIN(span, width - begin);
        const unsigned int id = ids[row], first = mix_bits(id + key[0]), second = mix_bits(id ^ key[1]);
        GLOBAL real *out = noise + row * width;
        for (int i = begin; i < end; ++i) {
            const int bits = mix_bits(mix_bits(first + i) ^ second) >> 8;  // as many as a float holds
            out[i] = (real)bits * ((real)1 / 16777216);
        }
    }
}
