// The function in the middle of a feed-forward block, and those of gates and soft caps.
#pragma once
#include "instructions.cuh"

// x * sigmoid(logit).
INLINE float times_sigmoid(float x, float logit) { return __fdividef(x, __fadd_rn(1.0f, exp2_approx(logit * -LOG2_E))); }

// Its error is near 1e-7, where that of the hardware's own tanh is 5e-4, which a soft cap would multiply.
INLINE float tanh_by_sigmoid(float x) { return __fadd_rn(times_sigmoid(2.0f, 2.0f * x), -1.0f); }

struct Activation {
    enum : u32 { SILU, GELU, GELU_TANH, RELU, SIGMOID, CLAMPED_SWIGLU } kind;
    // Only CLAMPED_SWIGLU has these.
    float alpha;
    float limit;

    INLINE float operator()(float x) const {
        if (kind == RELU) return fmaxf(x, 0.0f);
        if (kind == GELU) return __fmul_rn(0.5f * x, __fadd_rn(1.0f, erff(x * 0.7071067812f)));
        float logit = x;
        // (1 + tanh(u)) / 2 is sigmoid(2u).
        if (kind == GELU_TANH) logit = 1.595769122f * fmaf(0.044715f * x, x * x, x);
        if (kind == CLAMPED_SWIGLU) x = fminf(x, limit), logit = alpha * x;
        return times_sigmoid(kind == SIGMOID ? 1.0f : x, logit);
    }

    // What an activated gate multiplies, given its partner in the second half of the projection.
    INLINE float gated_input(float partner) const {
        return kind == CLAMPED_SWIGLU ? __fadd_rn(fmaxf(fminf(partner, limit), -limit), 1.0f) : partner;
    }
};
