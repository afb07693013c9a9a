/* ${name}: a recurrent model, exported by rnnx ${version}.
 *
 * One step, with each array in row-major order:
${shapes}
 * The weights take ${weight_bytes} bytes of constants, and a stream's state ${state_bytes} bytes.${error}
 *
 *     static ${name}_state state;
 *     ${arrays}
 *     ${name}_reset(&state);
 *     for (int t = 0; t < 100; ++t)
 *         ${name}_step(&state, ${arguments});
 */
#ifndef RNNX_${name}_H
#define RNNX_${name}_H

#include <stddef.h>
#include <stdint.h>

${macros}
#ifdef __cplusplus
extern "C" {
#endif

/* One stream's state, and its scratch space. It holds no pointer, so a copy of it is a snapshot. */
typedef struct {
    float states[2][${state_floats}];
    float scratch[${scratch_floats}];
    int32_t turn;
} ${name}_state;

size_t ${name}_state_size(void);

/* Starts a stream. Call it before the first step. */
void ${name}_reset(${name}_state *state);

/* Takes one step, and returns 0. For an id out of range it returns 1, and leaves the stream and the output alone. */
int ${name}_step(${name}_state *state, ${parameters});

/* Takes so many steps, whose arrays follow each other. It stops at the first that returns 1. */
int ${name}_run(${name}_state *state, ${parameters}, size_t steps);

#ifdef __cplusplus
}
#endif

#endif
