// The kind of a model's norms, and a norm over one head.
#pragma once
#include "common.cuh"

struct Normalization {
    // Whether the mean is subtracted first, which makes an RMS norm a layer norm.
    u32 centres;
    float epsilon;
};

// The whole warp must construct it. With null weights it changes nothing.
struct HeadNorm {
    const float *x, *weights;
    float mean = 0.0f, scale = 0.0f;

    INLINE HeadNorm(const float *x, u32 dim, const float *weights, Normalization how) : x(x), weights(weights) {
        if (!weights) return;
        const auto average = [&](auto term) {
            float sum = 0.0f;
            _Pragma("unroll 1") for (u32 i = threadIdx.x % WARP; i < dim; i += WARP) sum += term(x[i]);
            return reduce_warp(sum, Sum()) / dim;
        };
        if (how.centres) mean = average([](float x) { return x; });
        scale = rsqrtf(average([&](float x) { return (x - mean) * (x - mean); }) + how.epsilon);
        // Other lanes may be about to overwrite the numbers that this one has read.
        __syncwarp();
    }

    INLINE float operator[](u32 i) const { return weights ? (x[i] - mean) * scale * weights[i] : x[i]; }
};
