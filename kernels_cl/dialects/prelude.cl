// Precedes every kernel, after a dialect: opencl.cl, cuda.cl or cpu.cl. The host defines:
//   REAL   the type in which the kernel computes; BITS is 32 or 64 for floats and 0 for integers
//   LANES  elements to a vector, V
//   GROUP  work-items to a work-group
//   INDEX  `long` for a kernel whose offsets or counts pass 32 bits, and otherwise nothing

#ifndef INDEX
#define INDEX int
#endif
typedef INDEX index_t;

#ifndef UNROLL
#define UNROLL _Pragma("unroll")
#endif
#ifdef __R600__
#define UNROLL_IF_ROOMY _Pragma("unroll 1")  // its compiler cannot spill registers, and fails when they run out
#else
#define UNROLL_IF_ROOMY UNROLL
#endif

// Plain C has none of these for vectors, so its dialect brings its own.
#ifndef SELECT
#define SELECT(condition, a, b) ((condition) ? (a) : (b))
#define TRUTH(condition) ((condition) ? K(1) : K(0))
#define SPLAT(x) ((V)(x))
#endif

#define K(x) SPLAT((real)(x))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) - 1) / (b) + 1)  // for a > 0

// A work-item takes up to `share` tasks: on a CPU a run of them, and on a GPU every ITEMS-th, which coalesces.
#define TASK_PARAMETERS const index_t tasks, const index_t share
#if GROUP == 1
#define FOR_EACH_TASK(task) \
    for (index_t task = ITEM * share, last_task = task + MIN(share, tasks - task); task < last_task; ++task)
#else
#define FOR_EACH_TASK(task) for (index_t task = ITEM; task < tasks; task += ITEMS)
#endif
