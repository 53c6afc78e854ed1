// From one sequence's logits to a token, in one block.
//
// It follows draw.rs step for step, and gives the same token: floats are never fused, and every sum is
// of integers, so that its order does not matter.

constexpr u32 THREADS = 1024;
constexpr u32 NONE = 0xffffffffu;
constexpr u32 IS_REPEATED = 1u << 31;
constexpr float LOGIT_LIMIT = 1e30f;

struct Edit {
    u32 token;
    float bias;
    float penalty;
};

struct Sample {
    const float *logits;
    const u32 *mask;
    const Edit *edits;
    // Room for a number of each logit. A token of weight 0 is out.
    float *keys;
    u32 *weights;
    u32 *token;
    u64 random;
    u32 len;
    // NONE if there is no mask.
    u32 mask_words;
    u32 edits_len;
    float repetition_penalty;
    // Halvings of probability for each unit of score. 0 is greedy.
    float scale;
    u32 top_k;
    float top_p;
    u32 min_weight;
    float typical_p;
    u32 unused;
};

#define FOR_TOKENS(token) for (u32 token = threadIdx.x; token < a.len; token += THREADS)

// Every thread must call it, and every thread gets the result.
template <typename Op> __device__ u64 across_block(u64 value, Op op) {
    static_assert(THREADS == WARP * WARP, "a lane takes the result of a warp");
    __shared__ u64 of_warps[WARP];
    value = across_warp(value, op);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[threadIdx.x % WARP];
    __syncthreads();
    return across_warp(value, op);
}

__device__ inline float bounded(float logit) {
    logit = logit > -LOGIT_LIMIT ? logit : -LOGIT_LIMIT;
    return logit < LOGIT_LIMIT ? logit : LOGIT_LIMIT;
}

// Higher for the higher key, and of equals for the lower token.
__device__ inline u64 rank(float key, u32 token) {
    const u32 bits = __float_as_uint(__fadd_rn(key, 0.0f));
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | u32(~token);
}

__device__ inline float halvings(float score, float highest, float scale) {
    return fminf(__fmul_rn(__fsub_rn(highest, score), scale), 31.0f);
}

__device__ inline u32 weight(float halvings) {
    const float ROUNDER = 12582912.0f;
    const float whole = __fsub_rn(__fadd_rn(halvings, ROUNDER), ROUNDER), rest = __fsub_rn(whole, halvings);
    const float SERIES[] = {0.009618129f, 0.05550411f, 0.2402265f, 0.6931472f, 1.0f};
    float power = 0.0013333558f;
#pragma unroll
    for (u32 i = 0; i < 5; i++) power = __fadd_rn(__fmul_rn(power, rest), SERIES[i]);
    return u32(__fmul_rn(power, __uint_as_float((127 + 30 - u32(whole)) << 23)));
}

__device__ inline u32 surprise(float halvings) { return u32(__fmul_rn(halvings, 16777216.0f)); }

__device__ u64 total_weight(const Sample &a) {
    u64 total = 0;
    FOR_TOKENS(token) total += a.weights[token];
    return across_block(total, Sum());
}

__device__ inline u64 share(float p, u64 total) {
    const double wanted = ceil(double(p) * double(total));
    return wanted > 1.0 ? u64(wanted) : 1;
}

// Keeps the fewest best-ranked tokens whose count or weight reaches `wanted`. It bisects on the rank.
__device__ void cut(const Sample &a, bool by_count, u64 wanted) {
    u64 lowest = 0, highest = 0, live = 0;
    FOR_TOKENS(token) {
        if (a.weights[token] == 0) continue;
        const u64 own = rank(a.keys[token], token);
        lowest = Max()(lowest, ~own), highest = Max()(highest, own), live++;
    }
    // The last to stay ranks from `low` to below `high`, and those two have so many tokens at or above them.
    u64 low = ~across_block(lowest, Max()), high = across_block(highest, Max()) + 1;
    u64 from_low = across_block(live, Sum()), from_high = 0;
    if (by_count && from_low <= wanted) return;
    while (from_low - from_high > 1) {
        const u64 middle = low + (high - low) / 2;
        u64 count = 0, mass = 0;
        FOR_TOKENS(token) {
            const u32 own = rank(a.keys[token], token) >= middle ? a.weights[token] : 0;
            count += own > 0, mass += own;
        }
        count = across_block(count, Sum());
        if ((by_count ? count : across_block(mass, Sum())) >= wanted) {
            low = middle, from_low = count;
        } else {
            high = middle, from_high = count;
        }
    }
    FOR_TOKENS(token) {
        if (rank(a.keys[token], token) < low) a.weights[token] = 0;
    }
}

// The token whose weight covers `point`, with the weights laid end to end. In each round every warp
// weighs a part of the range, and the part with the point becomes the range.
__device__ u32 find(const Sample &a, u64 point) {
    __shared__ u64 parts[WARP];
    u32 start = 0, end = a.len;
    while (end - start > 1) {
        const u32 len = (end - start + WARP - 1) / WARP, own = start + threadIdx.x / WARP * len;
        u64 mass = 0;
        // Until now a thread has read only weights that it wrote itself.
        __syncthreads();
        for (u32 token = own + threadIdx.x % WARP; token < min(own + len, end); token += WARP) mass += a.weights[token];
        mass = across_warp(mass, Sum());
        if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = mass;
        __syncthreads();
        for (u32 part = 0; point >= parts[part]; part++) point -= parts[part], start += len;
        end = min(start + len, end);
    }
    return start;
}

__device__ u32 choose(const Sample &a) {
    FOR_TOKENS(token) a.keys[token] = bounded(a.logits[token]);
    __syncthreads();
    for (u32 i = threadIdx.x; i < a.edits_len; i += THREADS) {
        const Edit edit = a.edits[i];
        float &key = a.keys[edit.token & ~IS_REPEATED];
        float score = bounded(__fadd_rn(key, edit.bias));
        if (edit.token & IS_REPEATED) {
            score = score > 0.0f ? __fdiv_rn(score, a.repetition_penalty) : __fmul_rn(score, a.repetition_penalty);
        }
        key = bounded(__fsub_rn(score, edit.penalty));
    }
    __syncthreads();

    u64 best = 0;
    FOR_TOKENS(token) {
        if (a.mask_words == NONE || (token / 32 < a.mask_words && (a.mask[token / 32] >> token % 32 & 1))) {
            best = Max()(best, rank(a.keys[token], token));
        } else {
            a.keys[token] = minus_infinity();
        }
    }
    // With no token allowed, this is NONE.
    const u32 likeliest = ~u32(across_block(best, Max()));
    if (likeliest == NONE || a.scale == 0.0f) return likeliest;

    const float highest = a.keys[likeliest];
    FOR_TOKENS(token) a.weights[token] = weight(halvings(a.keys[token], highest, a.scale));
    if (a.top_k > 0) cut(a, true, a.top_k);
    if (a.top_p < 1.0f) cut(a, false, share(a.top_p, total_weight(a)));
    FOR_TOKENS(token) {
        if (a.weights[token] < a.min_weight) a.weights[token] = 0;
    }
    if (a.typical_p < 1.0f) {
        u64 sum = 0;
        FOR_TOKENS(token) sum += u64(a.weights[token]) * surprise(halvings(a.keys[token], highest, a.scale)) >> 16;
        const u64 total = total_weight(a);
        const u32 mean = u32(double(across_block(sum, Sum())) * 65536.0 / double(total));
        FOR_TOKENS(token) {
            const u32 own = surprise(halvings(a.keys[token], highest, a.scale));
            a.keys[token] = -float(max(own, mean) - min(own, mean));
        }
        cut(a, false, share(a.typical_p, total));
    }
    return find(a, __umul64hi(a.random, total_weight(a)));
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(Sample a) {
    const u32 token = choose(a);
    if (threadIdx.x == 0) *a.token = token;
}
