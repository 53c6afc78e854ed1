// The kernels around a mixture's products: choosing experts, grouping the choices, and summing the results.
#include "activation.cuh"
#include "batch.cuh"
#include "groups.cuh"

constexpr u32 THREADS = 256;
// The host's `experts.rs` has the same limit.
constexpr u32 MAX_EXPERTS = 1024;

struct Choice {
    // It is NONE in a row that only pads the batch.
    u32 expert;
    float weight;
};

struct Mixture {
    const Row *rows;
    // A row has a logit for each expert, and then one for the shared expert's gate.
    const float *logits;
    // A further factor for each expert's weight. It may be null.
    const float *scales;
    Choice *choices;
    u32 *sorted_choices;
    ExpertGroup *groups;
    u32 experts;
    u32 active;
    u32 renormalizes;
    u32 choice_count;
    // The most choices in a group.
    u32 group_len;
    u32 group_count;

    INLINE const float *logits_of(u32 row) const { return logits + u64(row) * (experts + 1); }
};

// Orders experts by their logits, and equal ones by their indices, with the first highest. No rank is 0 or all ones,
// and a NaN has a place in the order too, so a row always chooses experts that exist.
INLINE u64 rank_of(float logit, u32 expert) {
    const u32 bits = __float_as_uint(logit);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (MAX_EXPERTS - expert);
}

// A warp chooses one row's experts.
KERNEL(WARP) choose_experts(Mixture m) {
    Choice *choices = m.choices + blockIdx.x * m.active;
    if (!m.rows[blockIdx.x].pages) {
        _Pragma("unroll 1") for (u32 i = threadIdx.x; i < m.active; i += WARP) choices[i] = {NONE, 0.0f};
        return;
    }
    const float *logits = m.logits_of(blockIdx.x);
    float highest = 0.0f, total = 0.0f;
    u64 previous = ~0ull;
    _Pragma("unroll 1") for (u32 i = 0; i < m.active; i++) {
        u64 best = 0;
        _Pragma("unroll 4") for (u32 expert = threadIdx.x; expert < m.experts; expert += WARP) {
            const u64 rank = rank_of(logits[expert], expert);
            if (rank < previous && rank > best) best = rank;
        }
        previous = reduce_warp(best, Max());
        const u32 expert = MAX_EXPERTS - u32(previous);
        if (i == 0) highest = logits[expert];
        const float weight = exp2_approx((logits[expert] - highest) * LOG2_E);
        total += weight;
        if (i % WARP == threadIdx.x) choices[i] = {expert, m.scales ? weight * m.scales[expert] : weight};
    }
    if (!m.renormalizes) {
        total = 0.0f;
        _Pragma("unroll 1") for (u32 expert = threadIdx.x; expert < m.experts; expert += WARP) {
            total += exp2_approx((logits[expert] - highest) * LOG2_E);
        }
        total = reduce_warp(total, Sum());
    }
    _Pragma("unroll 1") for (u32 i = threadIdx.x; i < m.active; i += WARP) choices[i].weight /= total;
}

// The sum over this lane and those before it.
INLINE u32 running_sum(u32 value) {
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % WARP >= distance) value += earlier;
    }
    return value;
}

// One block sorts all the choices by counting, and cuts each expert's into groups.
KERNEL(THREADS) group_choices(Mixture m) {
    // First how many choices each expert has, and then where its next one goes.
    __shared__ u32 counters[MAX_EXPERTS];
    const auto each_choice = [&](auto visit) {
        _Pragma("unroll 4") for (u32 choice = threadIdx.x; choice < m.choice_count; choice += THREADS) {
            const u32 expert = m.choices[choice].expert;
            if (expert != NONE) visit(choice, &counters[expert]);
        }
    };
    _Pragma("unroll 1") for (u32 expert = threadIdx.x; expert < m.experts; expert += THREADS) counters[expert] = 0;
    __syncthreads();
    each_choice([](u32, u32 *counter) { atomicAdd(counter, 1); });
    __syncthreads();

    if (threadIdx.x < WARP) {
        u32 choices_before = 0, groups_before = 0;
        _Pragma("unroll 1") for (u32 first_expert = 0; first_expert < m.experts; first_expert += WARP) {
            const u32 expert = first_expert + threadIdx.x, count = expert < m.experts ? counters[expert] : 0;
            const u32 groups = div_ceil(count, m.group_len);
            const u32 choices_end = choices_before + running_sum(count), groups_end = groups_before + running_sum(groups);
            choices_before = __shfl_sync(ALL_LANES, choices_end, WARP - 1);
            groups_before = __shfl_sync(ALL_LANES, groups_end, WARP - 1);
            if (expert < m.experts) counters[expert] = choices_end - count;
            _Pragma("unroll 1") for (u32 i = 0; i < groups; i++) {
                const u32 first = choices_end - count + i * m.group_len;
                m.groups[groups_end - groups + i] = {expert, first, min(m.group_len, choices_end - first), 0};
            }
        }
        _Pragma("unroll 1") for (u32 i = groups_before + threadIdx.x; i < m.group_count; i += WARP) m.groups[i] = {};
    }
    __syncthreads();
    each_choice([&](u32 choice, u32 *counter) { m.sorted_choices[atomicAdd(counter, 1)] = choice; });
}

struct Combine {
    Mixture mixture;
    // A row for each choice.
    const float *results;
    // The shared expert's rows. They may be null, or the same as the output.
    const float *shared;
    float *output;
    u32 width;
    // Whether the sum is added to the output. Otherwise it replaces the output.
    u32 adds;
};

// A row's terms are summed in the order of its choices, which is the same in any batch.
KERNEL(THREADS) combine_experts(Combine c) {
    const Mixture &m = c.mixture;
    const u32 row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= c.width || !m.rows[row].pages) return;
    const u64 at = u64(row) * c.width + column;
    float sum = c.shared ? times_sigmoid(c.shared[at], m.logits_of(row)[m.experts]) : 0.0f;
    _Pragma("unroll 4") for (u32 choice = row * m.active; choice < (row + 1) * m.active; choice++) {
        sum = fmaf(m.choices[choice].weight, c.results[u64(choice) * c.width + column], sum);
    }
    c.output[at] = c.adds ? c.output[at] + sum : sum;
}
