// The function in the middle of a feed-forward block.
#pragma once
#include "instructions.cuh"

enum Activation : u32 { SILU, GELU, GELU_TANH, RELU };

INLINE float activate(Activation function, float x) {
    if (function == RELU) return fmaxf(x, 0.0f);
    if (function == GELU) return __fmul_rn(0.5f * x, __fadd_rn(1.0f, erff(x * 0.7071067812f)));
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    const float logit = function == SILU ? x : 1.595769122f * fmaf(0.044715f * x, x * x, x);
    return __fdividef(x, __fadd_rn(1.0f, exp2_approx(logit * -LOG2_E)));
}
