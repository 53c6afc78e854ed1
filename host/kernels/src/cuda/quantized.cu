// Products with quantized weights, in the planes that packed.rs describes.
//
// A few rows are multiplied straight from the codes, since reading those is all the time that it
// takes. For more, the weights are widened to bf16 a tile at a time, and cuBLAS does the rest.

constexpr u32 GROUP_COLUMNS = 32;
constexpr u32 RUN = 8;
constexpr u32 MAX_ROWS = 8;

struct Weights {
    const u8 *low;
    const u8 *high;
    const u16 *factors;
    u32 outputs;
    u32 columns;
    u32 low_bits;
    u32 high_bits;
    u32 scales;
    u32 has_offset;
    float zero;
    u32 unused;

    // The `index`th run of weights, counting through all the rows.
    __device__ void unpack(u64 index, float (&out)[RUN]) const {
        constexpr u32 GROUP_RUNS = GROUP_COLUMNS / RUN;
        const u16 *own = factors + index / GROUP_RUNS * (scales + has_offset);
        const float scale = from_f16(own[u32(index % GROUP_RUNS) * scales / GROUP_RUNS]);
        const float offset = (has_offset ? from_f16(own[1]) : 0.0f) - scale * zero;
        if (low_bits == 8) {
            const u64 codes = reinterpret_cast<const u64 *>(low)[index];
#pragma unroll
            for (u32 i = 0; i < RUN; i++) out[i] = scale * float(u32(codes >> 8 * i) & 0xff) + offset;
            return;
        }
        const u32 lows = reinterpret_cast<const u32 *>(low)[index];
        const u32 highs = high_bits == 0 ? 0 : high_bits == 1 ? high[index] : reinterpret_cast<const u16 *>(high)[index];
#pragma unroll
        for (u32 i = 0; i < RUN; i++) {
            const u32 code = (lows >> 4 * i & 0xf) | (highs >> high_bits * i & ((1u << high_bits) - 1)) << 4;
            out[i] = scale * float(code) + offset;
        }
    }
};

struct Multiply {
    Weights weights;
    const float *x;
    float *out;
    u32 rows;
    u32 out_width;
    // Whether the products are added to what `out` holds.
    u32 adds;
    u32 unused;
};

// A warp takes one output, for all the rows.
extern "C" __global__ void multiply(Multiply a) {
    const Weights &w = a.weights;
    const u32 lane = threadIdx.x % WARP, output = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (output >= w.outputs) return;

    const u32 runs = w.columns / RUN;
    float sums[MAX_ROWS] = {};
#pragma unroll 2
    for (u32 run = lane; run < runs; run += WARP) {
        float weights[RUN];
        w.unpack(u64(output) * runs + run, weights);
#pragma unroll
        for (u32 row = 0; row < MAX_ROWS; row++) {
            if (row >= a.rows) break;
            const float *x = a.x + row * w.columns + run * RUN;
            const Run<float, 4> first = load<4>(x), second = load<4>(x + 4);
#pragma unroll
            for (u32 i = 0; i < 4; i++) sums[row] += weights[i] * first.at[i] + weights[4 + i] * second.at[i];
        }
    }
#pragma unroll
    for (u32 row = 0; row < MAX_ROWS; row++) {
        if (row >= a.rows) break;
        const float sum = across_warp(sums[row], Sum());
        float *out = a.out + u64(row) * a.out_width + output;
        if (lane == 0) *out = a.adds ? *out + sum : sum;
    }
}

struct Widen {
    Weights weights;
    Run<u16, RUN> *out;
};

// A thread takes one run.
extern "C" __global__ void widen(Widen a) {
    const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= u64(a.weights.outputs) * a.weights.columns / RUN) return;
    float weights[RUN];
    a.weights.unpack(index, weights);
    Run<u16, RUN> rounded;
#pragma unroll
    for (u32 i = 0; i < RUN; i++) {
        // To the nearest bf16, and of two to the even one.
        const u32 bits = __float_as_uint(weights[i]);
        rounded.at[i] = u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
    a.out[index] = rounded;
}
