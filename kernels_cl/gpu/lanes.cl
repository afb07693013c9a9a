// Reductions across the threads of a block: by shuffles as far as the device has them, and beyond that through shared
// memory. The host defines SHUFFLES. On OpenCL it sets that only once opencl_shuffles.cl has passed on the device.
//
// SHUFFLE_XOR(x, bit) is the x of the thread whose number differs in `bit`, a literal below SHUFFLE_LANES.

#if SHUFFLES && defined(SHUFFLE_XOR)  // by the dialect of CUDA
#define SHUFFLE_LANES 32
#define LANES_ARE_CONSTANT 1
#elif SHUFFLES && defined(__AMDGCN__)
// AMD's driver lacks cl_khr_subgroup_shuffle. A swizzle stays within 32 lanes, whether a wavefront has 32 or 64.
#define SHUFFLE_LANES 32
#define LANES_ARE_CONSTANT 1
#define SWIZZLE(word, bit) __builtin_amdgcn_ds_swizzle(word, (bit) << 10 | 31)
#if BITS == 64
#define SHUFFLE_XOR(x, bit) as_double((int2)(SWIZZLE(as_int2(x).s0, bit), SWIZZLE(as_int2(x).s1, bit)))
#else
#define SHUFFLE_XOR(x, bit) as_float(SWIZZLE(as_int(x), bit))
#endif
#elif SHUFFLES && defined(cl_khr_subgroup_shuffle)
#if !defined(cl_khr_subgroups) && !defined(cl_intel_subgroups) && !defined(__opencl_c_subgroups)
uint __attribute__((overloadable)) get_max_sub_group_size(void);  // clang declares it only with one of those
#endif
#define SHUFFLE_LANES MIN((int)get_max_sub_group_size(), 32)  // a compiler may choose it for each kernel
#define LANES_ARE_CONSTANT 0
#define SHUFFLE_XOR(x, bit) sub_group_shuffle_xor(x, (uint)(bit))
#else
#define SHUFFLE_LANES 1
#define LANES_ARE_CONSTANT 1
#undef SHUFFLE_XOR
#define SHUFFLE_XOR(x, bit) (x)
#endif

#define COMBINE_NEAR_(COMBINE, totals, count, mask, bit) \
    if ((mask) & (bit) && (bit) < SHUFFLE_LANES) \
        UNROLL for (int n_ = 0; n_ < (count); ++n_) { \
            const real other_ = SHUFFLE_XOR((totals)[n_], bit); \
            (totals)[n_] = COMBINE((totals)[n_], other_); \
        }

// Reduces each of the `count` elements of `totals` over the threads whose LOCAL_ID differ only in the bits of `mask`.
// They all get the result. The whole block must come here, with the same mask. `exchange` is shared memory for
// count * GROUP elements. It is not touched if shuffles reach all those threads, and is free again afterwards.
#define COMBINE_LANES(COMBINE, totals, count, mask, exchange) { \
        COMBINE_NEAR_(COMBINE, totals, count, mask, 1) \
        COMBINE_NEAR_(COMBINE, totals, count, mask, 2) \
        COMBINE_NEAR_(COMBINE, totals, count, mask, 4) \
        COMBINE_NEAR_(COMBINE, totals, count, mask, 8) \
        COMBINE_NEAR_(COMBINE, totals, count, mask, 16) \
        const int far_ = (mask) & -SHUFFLE_LANES; \
        if (far_) { \
            UNROLL for (int n_ = 0; n_ < (count); ++n_) (exchange)[n_ * GROUP + LOCAL_ID] = (totals)[n_]; \
            SYNC_LOCAL; \
            UNROLL for (int n_ = 0; n_ < (count); ++n_) (totals)[n_] = (exchange)[n_ * GROUP + (LOCAL_ID & ~far_)]; \
            for (int bits_ = far_ & -far_; bits_; bits_ = (bits_ - far_) & far_) /* each subset of far_ */ \
                UNROLL for (int n_ = 0; n_ < (count); ++n_) \
                    (totals)[n_] = COMBINE((totals)[n_], (exchange)[n_ * GROUP + (LOCAL_ID & ~far_) + bits_]); \
            SYNC_LOCAL; \
        } \
    }
