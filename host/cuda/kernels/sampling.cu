// From the logits of a batch to its tokens and log-probabilities, with a block for each row.
//
// A draw follows the host's `sampling.rs` step for step and gives the same token: floats are never fused, and every sum
// is of integers, so that its order does not matter.
#include "instructions.cuh"

constexpr u32 THREADS = 1024;
constexpr u32 IS_REPEATED = 1u << 31;
constexpr u32 HAS_OVERFLOWED = 1u << 31;
constexpr float LOGIT_LIMIT = 1e30f;

struct Edit {
    u32 token;
    float bias;
    float penalty;
};

struct Job {
    const float *logits;
    // It is null if every token is allowed.
    const u32 *mask;
    const Edit *edits;
    // Room for two numbers for each logit: what the token is ranked by, and its weight. One of weight 0 is out.
    float *keys;
    u32 *weights;
    // The token; then, if it is scored, its log-probability, and a token and a log-probability for each alternative.
    u32 *result;
    u64 random;
    u32 len;
    u32 mask_words;
    u32 edits_len;
    float repetition_penalty;
    // Halvings of probability for each unit of score. 0 is greedy.
    float scale;
    u32 top_k;
    float top_p;
    u32 min_weight;
    float typical_p;
    // The token to score, or NONE to draw one.
    u32 given;
    // How many alternatives to list, or NONE for no score at all.
    u32 alternatives;
    u32 unused;
};

template <typename T, typename Op> INLINE T reduce(T value, Op op) { return reduce_block<THREADS>(value, op); }

// Calls `visit` with each of this thread's tokens and what `read` gives for it. One block has few threads for so long
// a row, so each reads several tokens before it waits for the first.
template <typename Read, typename Visit> INLINE void each_token(u32 len, Read read, Visit visit) {
    constexpr u32 IN_FLIGHT = 8;
    _Pragma("unroll 1") for (u32 first = threadIdx.x; first < len; first += IN_FLIGHT * THREADS) {
        decltype(read(0)) values[IN_FLIGHT];
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) values[i] = read(min(first + i * THREADS, len - 1));
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (first + i * THREADS < len) visit(first + i * THREADS, values[i]);
        }
    }
}

struct Candidate {
    float key;
    u32 weight;
};

template <typename Visit> INLINE void each_candidate(const Job &job, Visit visit) {
    each_token(job.len, [&](u32 token) { return Candidate{job.keys[token], job.weights[token]}; },
               [&](u32 token, Candidate candidate) { if (candidate.weight > 0) visit(token, candidate); });
}

// NaN becomes the lowest logit.
INLINE float bounded(float logit) { return fminf(fmaxf(logit, -LOGIT_LIMIT), LOGIT_LIMIT); }

// It is higher for the higher key, and of equal keys for the lower token. It is never 0.
INLINE u64 rank(float key, u32 token) {
    const u32 bits = __float_as_uint(__fadd_rn(key, 0.0f));
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | u32(~token);
}

INLINE u32 token_of(u64 rank) { return ~u32(rank); }
INLINE float key_of(u64 rank) { return __uint_as_float(rank >> 63 ? u32(rank >> 32) ^ 1u << 31 : ~u32(rank >> 32)); }

INLINE float halvings(float score, float highest, float scale) {
    return fminf(__fmul_rn(__fsub_rn(highest, score), scale), 31.0f);
}

INLINE u32 weight(float halvings) {
    constexpr float ROUNDER = 12582912.0f;
    const float whole = __fsub_rn(__fadd_rn(halvings, ROUNDER), ROUNDER), rest = __fsub_rn(whole, halvings);
    const float SERIES[] = {0.009618129f, 0.05550411f, 0.2402265f, 0.6931472f, 1.0f};
    float power = 0.0013333558f;
    UNROLL for (u32 i = 0; i < 5; i++) power = __fadd_rn(__fmul_rn(power, rest), SERIES[i]);
    return u32(__fmul_rn(power, __uint_as_float((127 + 30 - u32(whole)) << 23)));
}

INLINE u32 surprise(float halvings) { return u32(__fmul_rn(halvings, 16777216.0f)); }

INLINE u64 share(float p, u64 total) { return Max()(u64(ceil(__dmul_rn(p, total))), u64(1)); }

// The sum of `value` over the threads before this one.
INLINE u64 sum_before(u64 value) {
    __shared__ u64 of_warps[THREADS / WARP];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u64 sum = value;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    if (lane == WARP - 1) of_warps[warp] = sum;
    __syncthreads();
    const u64 earlier = lane < warp ? of_warps[lane] : 0;
    __syncthreads();
    return reduce_warp(earlier, Sum()) + sum - value;
}

// Keeps the fewest best-ranked tokens whose count or weight reaches `wanted`, and returns their weight.
//
// It is a radix selection. Each round sorts the ranks that are still in doubt into a bucket for each thread, and goes
// on with the bucket in which the sum is reached.
INLINE u64 cut(const Job &job, bool by_count, u64 wanted) {
    // Shared memory adds only 32 bits at once, so the carries are counted apart.
    __shared__ u32 counts[THREADS], sums[THREADS], carries[THREADS];
    __shared__ struct { u64 wanted; u32 bucket, count; } reached;

    u64 inverted_low = 0, high = 0;
    each_candidate(job, [&](u32 token, Candidate candidate) {
        const u64 own = rank(candidate.key, token);
        inverted_low = Max()(inverted_low, ~own), high = Max()(high, own);
    });
    u64 low = ~reduce(inverted_low, Max());
    high = reduce(high, Max());

    while (low < high) {
        const u32 shift = max(64 - __clzll(high - low) - 10, 0);
        static_assert(THREADS == 1 << 10);
        counts[threadIdx.x] = sums[threadIdx.x] = carries[threadIdx.x] = 0;
        if (threadIdx.x == 0) reached.count = 0;
        __syncthreads();
        each_candidate(job, [&](u32 token, Candidate candidate) {
            const u64 own = rank(candidate.key, token);
            if (own < low || own > high) return;
            const u32 bucket = (high - own) >> shift;
            atomicAdd(&counts[bucket], 1);
            if (!by_count && atomicAdd(&sums[bucket], candidate.weight) > ~candidate.weight) atomicAdd(&carries[bucket], 1);
        });
        __syncthreads();
        const u64 own = by_count ? counts[threadIdx.x] : u64(carries[threadIdx.x]) << 32 | sums[threadIdx.x];
        const u64 before = sum_before(own);
        if (before < wanted && wanted <= before + own) reached = {wanted - before, threadIdx.x, counts[threadIdx.x]};
        __syncthreads();
        const auto outcome = reached;
        __syncthreads();
        // There are fewer tokens than are wanted, so all of them stay.
        if (outcome.count == 0) break;
        high -= u64(outcome.bucket) << shift, wanted = outcome.wanted;
        low = high - min(high - low, (u64(1) << shift) - 1);
        if (outcome.count == 1) break;
    }

    u64 total = 0;
    each_candidate(job, [&](u32 token, Candidate candidate) {
        if (rank(candidate.key, token) < low) job.weights[token] = 0; else total += candidate.weight;
    });
    return reduce(total, Sum());
}

// The token whose weight covers `point`, with the weights laid end to end. In each round every warp weighs a part of
// the range, and the part with the point becomes the range.
INLINE u32 find(const Job &job, u64 point) {
    __shared__ u64 parts[THREADS / WARP];
    u32 start = 0, end = job.len;
    while (end - start > 1) {
        const u32 len = div_ceil(end - start, THREADS / WARP), own = start + threadIdx.x / WARP * len;
        u64 mass = 0;
        __syncthreads();
        _Pragma("unroll 8") for (u32 token = own + threadIdx.x % WARP; token < min(own + len, end); token += WARP) {
            mass += job.weights[token];
        }
        mass = reduce_warp(mass, Sum());
        if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = mass;
        __syncthreads();
        for (u32 part = 0; point >= parts[part]; part++) point -= parts[part], start += len;
        end = min(start + len, end);
    }
    return start;
}

// The scores that a draw starts from. Without edits they are the logits themselves, and nothing is copied.
INLINE const float *apply_edits(const Job &job) {
    if (job.edits_len == 0) return job.logits;
    each_token(job.len, [&](u32 token) { return job.logits[token]; }, [&](u32 token, float logit) { job.keys[token] = logit; });
    __syncthreads();
    _Pragma("unroll 1") for (u32 i = threadIdx.x; i < job.edits_len; i += THREADS) {
        const Edit edit = job.edits[i];
        float &key = job.keys[edit.token & ~IS_REPEATED];
        float score = bounded(__fadd_rn(bounded(key), edit.bias));
        if (edit.token & IS_REPEATED) {
            score = score > 0.0f ? __fdiv_rn(score, job.repetition_penalty) : __fmul_rn(score, job.repetition_penalty);
        }
        key = __fsub_rn(score, edit.penalty);
    }
    __syncthreads();
    return job.keys;
}

// It is NONE if the mask allows nothing.
INLINE u32 draw(const Job &job) {
    const float *scores = apply_edits(job), forbidden = __uint_as_float(0xff800000u);
    const auto read_key = [&](u32 token) {
        const u32 word = !job.mask ? ALL_LANES : token / 32 < job.mask_words ? job.mask[token / 32] : 0;
        const float key = bounded(scores[token]);
        return word >> token % 32 & 1 ? key : forbidden;
    };
    // A thread meets its tokens in order, so the first of equals stays.
    float highest = forbidden;
    u32 likeliest = NONE;
    each_token(job.len, read_key, [&](u32 token, float key) { if (key > highest) highest = key, likeliest = token; });
    const u64 best = reduce(rank(highest, likeliest), Max());
    if (token_of(best) == NONE || job.scale == 0.0f) return token_of(best);
    highest = key_of(best);

    u64 total = 0;
    each_token(job.len, read_key, [&](u32 token, float key) {
        job.keys[token] = key;
        total += job.weights[token] = weight(halvings(key, highest, job.scale));
    });
    total = reduce(total, Sum());

    // This is a loop so that the code of `cut` exists once.
    enum { TOP_K, TOP_P, TYPICAL_P };
    _Pragma("unroll 1") for (u32 step = TOP_K; step <= TYPICAL_P; step++) {
        if (step == TYPICAL_P && job.min_weight > 1) {
            total = 0;
            each_candidate(job, [&](u32 token, Candidate candidate) {
                if (candidate.weight < job.min_weight) job.weights[token] = 0; else total += candidate.weight;
            });
            total = reduce(total, Sum());
        }
        const float p = step == TOP_P ? job.top_p : job.typical_p;
        if (step == TOP_K ? job.top_k == 0 : !(p < 1.0f)) continue;
        if (step == TYPICAL_P) {
            const auto surprise_of = [&](Candidate candidate) { return surprise(halvings(candidate.key, highest, job.scale)); };
            u64 sum = 0;
            each_candidate(job, [&](u32, Candidate candidate) { sum += u64(candidate.weight) * surprise_of(candidate) >> 16; });
            const u32 mean = u32(double(reduce(sum, Sum())) * 65536.0 / double(total));
            each_candidate(job, [&](u32 token, Candidate candidate) {
                const u32 own = surprise_of(candidate);
                job.keys[token] = -float(max(own, mean) - min(own, mean));
            });
        }
        total = cut(job, step == TOP_K, step == TOP_K ? job.top_k : share(p, total));
    }
    return find(job, __umul64hi(job.random, total));
}

// Scores by the model's own distribution, before any edit or mask.
INLINE void score(const Job &job, u32 scored) {
    const auto read_logit = [&](u32 token) { return bounded(job.logits[token]); };
    float highest, log_sum;
    u64 previous = ~u64(0);
    _Pragma("unroll 1") for (u32 place = 0; place < max(job.alternatives, 1u); place++) {
        u64 best = 0;
        each_token(job.len, read_logit, [&](u32 token, float logit) {
            if (rank(logit, token) < previous) best = Max()(best, rank(logit, token));
        });
        previous = reduce(best, Max());
        if (place == 0) {
            highest = key_of(previous);
            float sum = 0.0f;
            each_token(job.len, read_logit, [&](u32, float logit) { sum += exp2_approx((logit - highest) * LOG2_E); });
            log_sum = logf(reduce(sum, Sum()));
        }
        if (threadIdx.x == 0 && place < job.alternatives) {
            job.result[2 + 2 * place] = token_of(previous);
            job.result[3 + 2 * place] = __float_as_uint(key_of(previous) - highest - log_sum);
        }
    }
    const float own = scored < job.len ? read_logit(scored) : -LOGIT_LIMIT;
    if (threadIdx.x == 0) job.result[1] = __float_as_uint(own - highest - log_sum);
}

struct Sample {
    const Job *jobs;
};

KERNEL(THREADS) sample(Sample s) {
    const Job job = s.jobs[blockIdx.x];
    const u32 token = job.given == NONE ? draw(job) : job.given;
    if (threadIdx.x == 0) {
        constexpr u32 EXPONENT = 0x7f800000;
        const bool has_overflowed = token < job.len && (__float_as_uint(job.logits[token]) & EXPONENT) == EXPONENT;
        job.result[0] = has_overflowed ? token | HAS_OVERFLOWED : token;
    }
    if (job.alternatives != NONE && token != NONE) score(job, token);
}
