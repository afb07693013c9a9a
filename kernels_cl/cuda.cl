// The words of opencl.cl, in CUDA C as NVRTC takes it without any header. A vector is always one element.

#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP)
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define GROUP_ID ((int)blockIdx.x)
#define LOCAL_ID ((int)threadIdx.x)
#define ITEM (GROUP_ID * GROUP + LOCAL_ID)
#define ITEMS ((int)gridDim.x * GROUP)
#define SYNC_LOCAL __syncthreads()
#define SYNC_ALL __syncthreads()
#define INLINE __device__ __forceinline__

#define long long long  // OpenCL's has 64 bits, on Windows too
typedef unsigned char uchar;
typedef REAL real;
typedef REAL V;
typedef int VI;
#define TO_BITS(x) __float_as_int(x)
#define FROM_BITS(x) __int_as_float(x)
#define TO_FLOAT(x) ((float)(x))
#undef INFINITY
#undef NAN
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

#if WHOLE_GRID
// A barrier for all the groups of a cooperative launch, which are sure to be running together.
__device__ unsigned int groups_arrived, barriers_passed;

INLINE void sync_grid()
{
    __syncthreads();
    if (threadIdx.x == 0) {
        const unsigned int passed = atomicAdd(&barriers_passed, 0u);
        __threadfence();
        if (atomicAdd(&groups_arrived, 1u) == gridDim.x - 1) {
            atomicExch(&groups_arrived, 0u);
            __threadfence();
            atomicAdd(&barriers_passed, 1u);
        }
        while (atomicAdd(&barriers_passed, 0u) == passed) {}
        __threadfence();
    }
    __syncthreads();
}
#endif
