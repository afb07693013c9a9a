// The macros in which the kernels are written, in OpenCL C 1.1. cuda.cl and cpu.cl define the same for CUDA and C.

#if BITS == 64 || defined(NEEDS_DOUBLE)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define GLOBAL __global
#define LOCAL __local   // qualifies a pointer
#define SHARED __local  // declares an array
#define ITEM ((int)get_global_id(0))
#define ITEMS ((int)get_global_size(0))
#define GROUP_ID ((int)get_group_id(0))
#define LOCAL_ID ((int)get_local_id(0))
#define SYNC_LOCAL barrier(CLK_LOCAL_MEM_FENCE)
#define SYNC_ALL barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
// Old Clover cannot call a function, and refuses `static`.
#define INLINE inline __attribute__((always_inline))

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#if LANES == 1
#define VECTOR(name) name
#else
#define VECTOR(name) JOIN(name, LANES)
#endif

typedef REAL real;
typedef VECTOR(REAL) V;
typedef VECTOR(int) VI;
typedef JOIN(REAL, 4) Quad;
// Not an array of quads: Rusticl 22 takes a constant index into one, through a cast, for a component that is absent.
#define LOCAL_MEMORY(name, quads) __local real name[4 * (quads)] __attribute__((aligned(sizeof(Quad))))
#define TO_BITS(x) VECTOR(as_int)(x)
#define FROM_BITS(x) VECTOR(as_float)(x)
#define ISSUE_LOADS
#define MUL_HI mul_hi
#if LANES > 1 && defined(__clang__)
#define TO_FLOAT(x) __builtin_convertvector(x, V)  // one instruction, where a driver's convert_floatn may be a call
#else
#define TO_FLOAT(x) VECTOR(convert_float)(x)
#endif

#if LANES > 1  // what only the CPU schedule needs
#define EVENS(a, b) (V)((a).even, (b).even)
#define ODDS(a, b) (V)((a).odd, (b).odd)
#define first_lane(v) ((v).s0)

// A function that stays out of line, and is so compiled once: PoCL compiles a kernel's own body three times.
// Without the width, recent compilers split each 64-byte vector in two and run out of registers.
#define NOINLINE __attribute__((noinline, min_vector_width(LANES * BITS)))

// Flags between work-items. What was written before `publish` can be read after `await`.
#define advance(flag, to) (atomic_cmpxchg(flag, (to) - 1, to) < (to))
#if defined(__clang__) && !defined(__SPIR__)
// A driver that compiles for the processor itself, as PoCL does. Its fences are empty, and ARM reorders without one.
#define publish(flag, value) __atomic_store_n(flag, value, __ATOMIC_RELEASE)
INLINE void await(volatile GLOBAL int *flag, int value)
{
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) < value) {}
}
#else
#define publish(flag, value) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_xchg(flag, value))
INLINE void await(volatile GLOBAL int *flag, int value)
{
    while (*flag < value) {}
    mem_fence(CLK_GLOBAL_MEM_FENCE);
}
#endif
#endif
