// Just enough of CUDA C for g++ to build our kernels. shim.cpp runs them.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // blocks take turns. Those that run together use only the launch's memory.

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
void __syncwarp();
unsigned atomicAdd(unsigned *counter, unsigned value);
int run_grid(void (*thread)(void **), void **arguments, int blocks, int threads, int shared,
             bool backward, bool cooperative);

inline void __threadfence() {}
template <class T> T __shfl_xor_sync(unsigned, T value, int lanes)
{
    static T offered[1024];
    offered[threadIdx.x] = value;
    __syncwarp();
    value = offered[threadIdx.x ^ lanes];
    __syncwarp();
    return value;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

#define OVERLOAD(name) \
    namespace shim { inline float name(float x) { return __builtin_##name##f(x); } \
                     inline double name(double x) { return __builtin_##name(x); } } \
    using shim::name;
OVERLOAD(exp) OVERLOAD(expm1) OVERLOAD(log) OVERLOAD(log1p) OVERLOAD(log2) OVERLOAD(tanh) OVERLOAD(sqrt)
#define __expf(x) __builtin_exp2f((x) * 1.44269504f)
#define __fdividef(x, y) ((x) * (1.0f / (y)))
OVERLOAD(floor) OVERLOAD(rint) OVERLOAD(sin) OVERLOAD(cos) OVERLOAD(atan) OVERLOAD(erf) OVERLOAD(lgamma)
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }

template <class... Parameters> struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
};

template <class... Parameters> void call(void (*kernel)(Parameters...), void **arguments)
{
    Call<Parameters...>{kernel, *(Parameters *)*arguments++...};  // braces evaluate from left to right
}

template <class... Parameters> int sizes_of(void (*)(Parameters...), int *sizes)
{
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

#define EXPORT(kernel) \
    extern "C" int parameter_sizes(int *sizes) { return sizes_of(kernel, sizes); } \
    extern "C" int launch(void **arguments, int blocks, int threads, int shared, bool backward, bool cooperative) \
    { \
        const auto thread = [](void **given) { call(kernel, given); }; \
        return run_grid(thread, arguments, blocks, threads, shared, backward, cooperative); \
    }
