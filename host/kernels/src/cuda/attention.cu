// Paged attention over a ragged batch.
//
// A warp takes one row and up to HEADS query heads that share a KV head, which it reads once for all
// of them. It goes through the pages with a running softmax. For the scores a lane is a token of the
// page, and for the values it is a pair of dimensions.
//
// A small batch would leave most of the GPU idle, so its pages are dealt out to `splits` warps, and
// `merge` joins their results.

constexpr u32 WARPS = 4;
constexpr u32 HEADS = 4;
constexpr u32 MAX_DIM = 256;
constexpr u32 LANE_PAIRS = MAX_DIM / 2 / WARP;

// The maximum before any key is seen. With -inf, two of them would differ by NaN.
constexpr float LOWEST = -3.0e38f;

struct Attention {
    Paging paging;
    // A row starts with the queries.
    const float *x;
    float *out;
    // For each row, head and split: the weighted sum of values, the highest score, the sum of weights.
    float *partial;
    // T5's bias: the bucket of each distance, with 0 in the middle, and a number for each bucket and head.
    const u32 *buckets;
    const float *bias;
    u32 buckets_len;
    u32 x_width;
    // The most keys that a query sees of its past. With 0 it sees the encoder's input.
    u32 window;
    u32 splits;
    float scale;
    u32 unused;
};

__device__ inline float widen(u16 bits) { return from_f16(bits); }
__device__ inline float widen(float number) { return number; }

template <typename T>
__device__ void attend_pages(const Attention &a, Run<float, 4> (*queries)[MAX_DIM / 4], float (*weights)[WARP]) {
    const Paging &p = a.paging;
    const u32 group = p.queries / p.kv, slices = (group + HEADS - 1) / HEADS;
    const u32 lane = threadIdx.x % WARP, item = blockIdx.x * WARPS + threadIdx.x / WARP;
    const u32 split = item % a.splits, slice = item / a.splits % slices;
    const u32 kv_head = item / a.splits / slices % p.kv, row = item / a.splits / slices / p.kv;
    if (row >= p.rows) return;
    const u32 first_head = kv_head * group + slice * HEADS, heads = min(HEADS, group - slice * HEADS);

    const Place place = p.places[row];
    const u32 end = a.window ? place.position + 1 : place.input_tokens;
    const u32 start = a.window ? max(end - min(end, a.window), place.input_tokens) : 0;

    for (u32 h = 0; h < HEADS; h++) {
        for (u32 d = lane; d < p.dim; d += WARP) {
            queries[h][d / 4].at[d % 4] = h < heads ? a.x[u64(row) * a.x_width + (first_head + h) * p.dim + d] : 0.0f;
        }
    }
    __syncwarp();

    // A lane's `total` covers its own tokens only.
    float highest[HEADS], total[HEADS] = {}, sums[HEADS][LANE_PAIRS][2] = {};
#pragma unroll
    for (u32 h = 0; h < HEADS; h++) highest[h] = LOWEST;

    for (u32 page = start / PAGE_TOKENS + split; page * PAGE_TOKENS < end; page += a.splits) {
        const u32 first = page * PAGE_TOKENS, key = first + lane;
        const T *keys = p.page<T>(place, page) + kv_head * p.dim;
        const bool is_seen = start <= key && key < end;

        float scores[HEADS] = {};
        if (is_seen) {
#pragma unroll 4
            for (u32 d = 0; d < p.dim; d += 4) {
                const Run<T, 4> run = load<4>(keys + lane * p.token_width() + d);
#pragma unroll
                for (u32 h = 0; h < HEADS; h++) {
                    const Run<float, 4> query = queries[h][d / 4];
#pragma unroll
                    for (u32 i = 0; i < 4; i++) scores[h] += query.at[i] * widen(run.at[i]);
                }
            }
        }

#pragma unroll
        for (u32 h = 0; h < HEADS; h++) {
            if (a.buckets_len > 0 && h < heads) {
                const u32 shifted = key + a.buckets_len / 2;
                const u32 bucket = a.buckets[min(shifted - min(shifted, place.position), a.buckets_len - 1)];
                scores[h] += a.bias[bucket * p.queries + first_head + h];
            }
            const float score = is_seen ? scores[h] * a.scale : minus_infinity();
            const float next = fmaxf(highest[h], across_warp(score, Max()));
            const float weight = expf(score - next), correction = expf(highest[h] - next);
            weights[h][lane] = weight;
            highest[h] = next;
            total[h] = total[h] * correction + weight;
#pragma unroll
            for (u32 i = 0; i < LANE_PAIRS; i++) {
                sums[h][i][0] *= correction;
                sums[h][i][1] *= correction;
            }
        }
        __syncwarp();

        // The page's other tokens may hold anything, so they are not even multiplied by 0.
        const u32 first_token = max(start, first) - first, end_token = min(end - first, PAGE_TOKENS);
#pragma unroll
        for (u32 i = 0; i < LANE_PAIRS; i++) {
            const u32 d = 2 * (i * WARP + lane);
            if (d >= p.dim) continue;
#pragma unroll 8
            for (u32 token = first_token; token < end_token; token++) {
                const Run<T, 2> values = load<2>(keys + token * p.token_width() + p.kv * p.dim + d);
#pragma unroll
                for (u32 h = 0; h < HEADS; h++) {
                    sums[h][i][0] += weights[h][token] * widen(values.at[0]);
                    sums[h][i][1] += weights[h][token] * widen(values.at[1]);
                }
            }
        }
        __syncwarp();
    }

#pragma unroll
    for (u32 h = 0; h < HEADS; h++) {
        const float weight = across_warp(total[h], Sum());
        if (h >= heads) continue;
        const u64 head = u64(row) * p.queries + first_head + h;
        const bool is_whole = a.splits == 1;
        float *out = is_whole ? a.out + head * p.dim : a.partial + (head * a.splits + split) * (p.dim + 2);
        const float share = is_whole ? 1.0f / weight : 1.0f;
#pragma unroll
        for (u32 i = 0; i < LANE_PAIRS; i++) {
            const u32 d = 2 * (i * WARP + lane);
            if (d >= p.dim) continue;
            out[d] = sums[h][i][0] * share;
            out[d + 1] = sums[h][i][1] * share;
        }
        if (!is_whole && lane == 0) {
            out[p.dim] = highest[h];
            out[p.dim + 1] = weight;
        }
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP) attend(Attention a) {
    __shared__ Run<float, 4> queries[WARPS][HEADS][MAX_DIM / 4];
    __shared__ float weights[WARPS][HEADS][WARP];
    const u32 warp = threadIdx.x / WARP;
    if (a.paging.is_wide) {
        attend_pages<float>(a, queries[warp], weights[warp]);
    } else {
        attend_pages<u16>(a, queries[warp], weights[warp]);
    }
}

// A block takes one head of one row.
extern "C" __global__ void merge(Attention a) {
    const u32 dim = a.paging.dim, width = dim + 2;
    const float *partial = a.partial + u64(blockIdx.x) * a.splits * width;
    float highest = LOWEST;
    for (u32 split = 0; split < a.splits; split++) highest = fmaxf(highest, partial[split * width + dim]);

    for (u32 d = threadIdx.x; d < dim; d += blockDim.x) {
        float sum = 0.0f, total = 0.0f;
        for (u32 split = 0; split < a.splits; split++) {
            const float *part = partial + split * width;
            const float correction = expf(part[dim] - highest);
            sum += part[d] * correction;
            total += part[dim + 1] * correction;
        }
        a.out[u64(blockIdx.x) * dim + d] = sum / total;
    }
}
