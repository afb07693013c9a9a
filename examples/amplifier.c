/* Plays a WAV file of 16-bit samples through the model that amplifier.py exports, with a stream for each channel.
 *
 *     cc -O2 -I. amplifier.c amp.c -o amplifier && ./amplifier clean.wav played.wav
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "amp.h"

#define MAX_CHANNELS 8

static void fail(const char *path, const char *problem)
{
    fprintf(stderr, "%s: %s\n", path, problem);
    exit(1);
}

static unsigned long number(const unsigned char *bytes, int count)
{
    return count ? bytes[0] | number(bytes + 1, count - 1) << 8 : 0;
}

static void play(unsigned char *samples, size_t count, size_t channels)
{
    static amp_state states[MAX_CHANNELS];
    for (size_t channel = 0; channel < channels; ++channel) amp_reset(&states[channel]);
    for (size_t i = 0; i < count; ++i, samples += 2) {
        float x = (int16_t)number(samples, 2) / 32768.0f, y;
        amp_step(&states[i % channels], &x, &y);
        const uint16_t result = (uint16_t)(y >= 1 ? 32767 : y > -1 ? (int)(y * 32768) : -32768);
        samples[0] = result & 0xFF;
        samples[1] = result >> 8;
    }
}

int main(int argc, char **argv)
{
    if (argc != 3) fail("usage", "amplifier IN.wav OUT.wav");
    FILE *file = fopen(argv[1], "rb");
    if (!file || fseek(file, 0, SEEK_END)) fail(argv[1], "cannot be read");
    const size_t size = (size_t)ftell(file);
    unsigned char *wav = malloc(size);
    rewind(file);
    if (size < 12 || !wav || fread(wav, 1, size, file) != size || memcmp(wav, "RIFF", 4) || memcmp(wav + 8, "WAVE", 4))
        fail(argv[1], "is not a WAV file");
    fclose(file);

    /* Each chunk has a name and a length. All but the samples stay as they are. */
    size_t at = 12, channels = 0, length;
    for (;; at += 8 + length + length % 2) {
        if (at + 8 > size) fail(argv[1], "has no samples");
        const unsigned char *body = wav + at + 8;
        length = number(wav + at + 4, 4);
        if (length > size - at - 8) length = size - at - 8; /* as from a recorder that did not know it yet */
        if (!memcmp(wav + at, "data", 4)) break;
        if (!memcmp(wav + at, "fmt ", 4) && length >= 16) {
            const unsigned long format = number(body + (number(body, 2) == 0xFFFE && length >= 26 ? 24 : 0), 2);
            channels = format == 1 && number(body + 14, 2) == 16 ? number(body + 2, 2) : 0;
        }
    }
    if (!channels || channels > MAX_CHANNELS) fail(argv[1], "must have 16-bit PCM samples, in 1 to 8 channels");
    play(wav + at + 8, length / 2, channels);

    file = fopen(argv[2], "wb");
    if (!file || fwrite(wav, 1, size, file) != size || fclose(file)) fail(argv[2], "cannot be written");
    free(wav);
    return 0;
}
