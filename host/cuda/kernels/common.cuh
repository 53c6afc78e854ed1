// Types and reductions that every kernel uses. No header of the toolkit is included, so NVRTC is all that a
// build needs.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

[[maybe_unused]] constexpr u32 WARP = 32;
[[maybe_unused]] constexpr u32 ALL_LANES = 0xffffffffu;
[[maybe_unused]] constexpr u32 NONE = 0xffffffffu;
[[maybe_unused]] constexpr float LOG2_E = 1.442695041f;

INLINE constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }

// Values that are loaded or stored with one instruction.
template <typename T, u32 N> struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

template <typename T, u32 N> INLINE Vector<T, N> load(const void *address) {
    return *static_cast<const Vector<T, N> *>(address);
}

struct Sum {
    template <typename T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    INLINE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each run of LANES neighbouring lanes. The whole warp must call it, and every lane gets its result.
template <u32 LANES = WARP, typename T, typename Op> INLINE T reduce_warp(T value, Op op) {
    UNROLL for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The whole block must call it, and every thread gets the result.
template <u32 THREADS, typename T, typename Op> INLINE T reduce_block(T value, Op op) {
    constexpr u32 WARPS = THREADS / WARP;
    __shared__ T of_warps[WARPS];
    value = reduce_warp(value, op);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[threadIdx.x % WARPS];
    // The next reduction reuses the array.
    __syncthreads();
    return reduce_warp<WARPS>(value, op);
}
