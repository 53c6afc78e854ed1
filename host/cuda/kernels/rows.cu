// The operations between a layer's products. Each takes one row at a time.
#include "activation.cuh"
#include "batch.cuh"
#include "operand.cuh"

constexpr u32 THREADS = 512;

struct Normalization {
    // Whether the mean is subtracted first, which makes an RMS norm a layer norm.
    u32 centres;
    float epsilon;
};

struct Norm {
    const float *hidden;
    // The row of `hidden` for each row of the output. If it is null, they are the same.
    const u32 *selected;
    const float *weight;
    // It may be null.
    const float *bias;
    Operand output;
    Normalization how;
    u32 width;
    u32 unused;
};

// A block selects a row, normalizes it, and rounds it for the product that follows.
KERNEL(THREADS) norm(Norm n) {
    const float *x = n.hidden + u64(n.selected ? n.selected[blockIdx.x] : blockIdx.x) * n.width;
    const auto each_pair = [&](auto visit) {
        constexpr u32 IN_FLIGHT = 4;
        _Pragma("unroll 1") for (u32 first = 2 * threadIdx.x; first < n.width; first += 2 * THREADS * IN_FLIGHT) {
            Vector<float, 2> pairs[IN_FLIGHT];
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) pairs[i] = load<float, 2>(x + min(first + 2 * THREADS * i, n.width - 2));
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
                if (first + 2 * THREADS * i < n.width) visit(first + 2 * THREADS * i, pairs[i].at[0], pairs[i].at[1]);
            }
        }
    };
    // The matrices have pushed the weights out of every cache, and they can be on their way during the sums.
    _Pragma("unroll 1") for (u32 i = 8 * threadIdx.x; i < n.width; i += 8 * THREADS) prefetch(n.weight + i);

    float mean = 0.0f, squares = 0.0f;
    if (n.how.centres) {
        each_pair([&](u32, float a, float b) { mean += a + b; });
        mean = reduce_block<THREADS>(mean, Sum()) / n.width;
    }
    each_pair([&](u32, float a, float b) { squares += (a - mean) * (a - mean) + (b - mean) * (b - mean); });
    const float scale = rsqrtf(reduce_block<THREADS>(squares, Sum()) / n.width + n.how.epsilon);
    each_pair([&](u32 column, float a, float b) {
        const Vector<float, 2> weight = load<float, 2>(n.weight + column);
        const Vector<float, 2> bias = n.bias ? load<float, 2>(n.bias + column) : Vector<float, 2>{};
        n.output.write_pair(blockIdx.x, column, (a - mean) * scale * weight.at[0] + bias.at[0],
                            (b - mean) * scale * weight.at[1] + bias.at[1]);
    });
}

struct Store {
    const Row *rows;
    // A row has the query heads, of which there may be none, and then the keys and the values.
    float *qkv;
    // The weights of a norm over each query head, and then of one over each key head. It may be null.
    const float *head_norms;
    // Radians a position, for each of the `rotated_pairs`.
    const float *frequencies;
    Heads heads;
    Normalization how;
    u32 rotated_pairs;
    float amplitude;
    u32 layer;
    u32 unused;
};

INLINE void sin_cos(float angle, float &sine, float &cosine) {
    // The hardware's sine is accurate only near zero. Subtracting 2 pi in two parts keeps the angle's precision.
    const float turns = rintf(angle * 0.1591549431f);
    __sincosf(fmaf(turns, 1.748455531e-7f, fmaf(turns, -6.283185482f, angle)), &sine, &cosine);
}

// A warp normalizes and rotates one head of one row. A query stays where it is, and a key or value goes to its page.
KERNEL(THREADS) rope_and_store(Store s) {
    const Heads heads = s.heads;
    const u32 head = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 first_value = heads.queries + heads.kv, all_heads = first_value + heads.kv;
    const Row row = s.rows[blockIdx.x];
    if (head >= all_heads || !row.pages) return;
    const bool is_query = head < heads.queries, is_value = head >= first_value;
    float *x = s.qkv + (u64(blockIdx.x) * all_heads + head) * heads.dim;

    const float *weights = s.head_norms && !is_value ? s.head_norms + (is_query ? 0 : heads.dim) : nullptr;
    float mean = 0.0f, scale = 0.0f;
    if (weights) {
        const auto average = [&](auto term) {
            float sum = 0.0f;
            _Pragma("unroll 1") for (u32 i = lane; i < heads.dim; i += WARP) sum += term(x[i]);
            return reduce_warp(sum, Sum()) / heads.dim;
        };
        if (s.how.centres) mean = average([](float x) { return x; });
        scale = rsqrtf(average([&](float x) { return (x - mean) * (x - mean); }) + s.how.epsilon);
        // Other lanes are about to overwrite the numbers that this one has read.
        __syncwarp();
    }
    const auto read = [&](u32 i) { return weights ? (x[i] - mean) * scale * weights[i] : x[i]; };

    u16 *target = nullptr;
    if (!is_query) {
        target = heads.planes(row.pages[row.position / PAGE_TOKENS], s.layer, (head - heads.queries) % heads.kv) +
                 is_value * heads.key_planes * heads.plane_len() + row.position % PAGE_TOKENS * heads.padded_dim();
    }
    const auto write = [&](u32 i, float number) {
        if (is_query) return void(x[i] = number);
        const u16 rounded = target[i] = to_f16(number);
        if (!is_value && heads.key_planes == 2) target[heads.plane_len() + i] = to_f16(number - from_f16(rounded));
    };

    // A lane takes two numbers at a time: a pair that rope turns against each other, or two that it leaves alone.
    const u32 pairs = is_value ? 0 : s.rotated_pairs;
    _Pragma("unroll 1") for (u32 i = lane; i < heads.dim / 2; i += WARP) {
        const u32 first = i < pairs ? i : 2 * i, second = i < pairs ? i + pairs : 2 * i + 1;
        const float a = read(first), b = read(second);
        float sine = 0.0f, cosine = 1.0f;
        if (i < pairs) {
            sin_cos(__fmul_rn(row.position, s.frequencies[i]), sine, cosine);
            sine *= s.amplitude, cosine *= s.amplitude;
        }
        write(first, a * cosine - b * sine), write(second, a * sine + b * cosine);
    }
}

struct Activate {
    const float *input;
    Operand output;
    u32 width;
    // Whether a row of the input is twice as wide, with the gates first.
    u32 is_gated;
    Activation function;
    float scale;
};

// For a matrix in several bands, whose gates and partners do not meet in one product.
KERNEL(THREADS) activate_rows(Activate a) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= a.width) return;
    const float *x = a.input + (u64(blockIdx.x) * a.width << a.is_gated) + column;
    a.output.write(blockIdx.x, column, activate(a.function, x[0]) * (a.is_gated ? x[a.width] : 1.0f) * a.scale);
}

struct Reorder {
    Operand input;
    Operand output;
    const u32 *order;
    u32 width;
    u32 unused;
};

// For GPTQ's activation order, which shuffles a matrix's columns.
KERNEL(THREADS) reorder_columns(Reorder r) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column < r.width) r.output.write(blockIdx.x, column, r.input.read(blockIdx.x, r.order[column]));
}

struct Exchange {
    const Row *rows;
    float *hidden;
    // Where in a page the saved rows start.
    u64 offset_bytes;
    u32 width;
    u32 saves;
};

// Saves an encoder's hidden rows in their pages, or restores them.
KERNEL(THREADS) exchange_hidden(Exchange e) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= e.width) return;
    const Row row = e.rows[blockIdx.x];
    float *saved = reinterpret_cast<float *>(row.pages[row.position / PAGE_TOKENS] + e.offset_bytes) +
                   row.position % PAGE_TOKENS * e.width + column;
    float *hidden = e.hidden + u64(blockIdx.x) * e.width + column;
    *(e.saves ? saved : hidden) = *(e.saves ? hidden : saved);
}
