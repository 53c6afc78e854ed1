// Comes before each kernel's source. There are no includes, so NVRTC needs no headers at run time.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

[[maybe_unused]] constexpr u32 WARP = 32;
[[maybe_unused]] constexpr u32 PAGE_TOKENS = 32;

// The tests' shim has its own.
#ifdef __CUDACC_RTC__
__device__ inline float from_f16(u16 bits) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
}

__device__ inline u16 to_f16(float number) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    return bits;
}
#endif

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }

// Numbers that are loaded or stored with one instruction.
template <typename T, u32 N> struct alignas(sizeof(T) * N) Run {
    T at[N];
};

template <u32 N, typename T> __device__ inline Run<T, N> load(const T *first) {
    return *reinterpret_cast<const Run<T, N> *>(first);
}

struct Sum {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <typename T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Every lane must call it, and every lane gets the result.
template <typename T, typename Op> __device__ inline T across_warp(T value, Op op) {
#pragma unroll
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

// Where a row of a batch stands in its sequence.
struct Place {
    u32 position;
    u32 input_tokens;
    // Where the addresses of the sequence's pages start, among those of the pass.
    u64 first_page;
};

// A batch and its pages. For each layer and token, a page has the keys of all heads and then the values.
struct Paging {
    const Place *places;
    const u64 *pages;
    u32 rows;
    u32 layer;
    u32 queries;
    u32 kv;
    u32 dim;
    // Whether pages are in f32, not f16.
    u32 is_wide;

    // The layer's first key in a sequence's `index`th page.
    template <typename T> __device__ T *page(const Place &place, u32 index) const {
        return reinterpret_cast<T *>(pages[place.first_page + index]) + u64(layer) * PAGE_TOKENS * token_width();
    }

    __device__ u32 token_width() const { return 2 * kv * dim; }
};
