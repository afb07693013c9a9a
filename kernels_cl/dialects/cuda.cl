// The words of dialects/opencl.cl, in CUDA C as NVRTC takes it without any header. A vector is always one element.

#ifdef TIME_LOOP  // which should not spill registers to make room for a second block
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP, 1)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP)
#endif
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define GROUP_ID ((int)blockIdx.x)
#define LOCAL_ID ((int)(threadIdx.x % GROUP))  // which tells the compiler its range
#define ITEM (GROUP_ID * GROUP + LOCAL_ID)
#define ITEMS ((int)gridDim.x * GROUP)
#define SYNC_LOCAL __syncthreads()
#define SYNC_ALL __syncthreads()
#define SHUFFLE_XOR(x, lanes) __shfl_xor_sync(0xFFFFFFFFu, x, lanes)
#define INLINE __device__ __forceinline__

#define long long long  // OpenCL's has 64 bits, on Windows too
typedef unsigned char uchar;
typedef REAL real;
typedef REAL V;
typedef int VI;
struct alignas(16) Quad { real x, y, z, w; };
#define TO_BITS(x) __float_as_int(x)
#define FROM_BITS(x) __int_as_float(x)
#define QUICK_EXP __expf  // its error is about what one more rounding of its argument would cause
#define QUICK_DIVIDE __fdividef  // to two roundings
#define ISSUE_LOADS asm volatile("" ::: "memory")  // the compiler moves no load past it, down to its use
#define MUL_HI __umulhi
#define TO_FLOAT(x) ((float)(x))

#ifdef SHARED_MEMORY_QUADS
// Static shared memory is limited to 48 KB. Dynamic shared memory may be all that a multiprocessor has.
extern __shared__ __align__(32) Quad launch_memory[];
#define LOCAL_MEMORY(name, quads) real *const name = (real *)launch_memory
#endif

#undef INFINITY
#undef NAN
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

#if COOPERATIVE
// A barrier for some of the blocks of a cooperative launch, which are sure to be resident together. They have their
// own counter, `arrivals`, which only grows. Each block waits until it has reached `expected`.
INLINE void grid_barrier(unsigned int *arrivals, const unsigned int expected)
{
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned int arrived = atomicAdd(arrivals, 1u) + 1;
        while (arrived < expected) arrived = atomicAdd(arrivals, 0u);
        __threadfence();
    }
    __syncthreads();
}
#endif
