// The operations between a layer's products. Each takes one row at a time.
#include "activation.cuh"
#include "batch.cuh"
#include "normalization.cuh"
#include "operand.cuh"

constexpr u32 THREADS = 512;

struct Norm {
    const float *input;
    // The row of `input` for each row of the output. If it is null, they are the same.
    const u32 *selected;
    // If it is null, the rows are not normalized but multiplied by `scale`.
    const float *weight;
    // It may be null.
    const float *bias;
    // It may be the input. If it is null, the results go to `operand`.
    float *output;
    Operand operand;
    Normalization how;
    u32 width;
    // Whether the results are added to `output`. Otherwise they replace it.
    u32 adds;
    float scale;
    u32 unused;
};

// A block selects a row and normalizes it. It then rounds the row for the product that follows, or keeps it in f32.
KERNEL(THREADS) norm(Norm n) {
    const float *x = n.input + u64(n.selected ? n.selected[blockIdx.x] : blockIdx.x) * n.width;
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

    float mean = 0.0f, scale = n.scale;
    if (n.weight) {
        // The matrices have pushed the weights out of every cache, and they can be on their way during the sums.
        _Pragma("unroll 1") for (u32 i = 8 * threadIdx.x; i < n.width; i += 8 * THREADS) prefetch(n.weight + i);
        if (n.how.centres) {
            each_pair([&](u32, float a, float b) { mean += a + b; });
            mean = reduce_block<THREADS>(mean, Sum()) / n.width;
        }
        float squares = 0.0f;
        each_pair([&](u32, float a, float b) { squares += (a - mean) * (a - mean) + (b - mean) * (b - mean); });
        scale = rsqrtf(reduce_block<THREADS>(squares, Sum()) / n.width + n.how.epsilon);
    }
    each_pair([&](u32 column, float a, float b) {
        using Pair = Vector<float, 2>;
        const Pair weight = n.weight ? load<float, 2>(n.weight + column) : Pair{{1.0f, 1.0f}};
        const Pair bias = n.bias ? load<float, 2>(n.bias + column) : Pair{};
        a = (a - mean) * scale * weight.at[0] + bias.at[0], b = (b - mean) * scale * weight.at[1] + bias.at[1];
        if (!n.output) return n.operand.write_pair(blockIdx.x, column, a, b);
        Pair &output = *reinterpret_cast<Pair *>(n.output + u64(blockIdx.x) * n.width + column);
        const Pair before = n.adds ? output : Pair{};
        output = {{before.at[0] + a, before.at[1] + b}};
    });
}

// What is done to each head of the queries, of the keys or of the values.
struct HeadSteps {
    // The weights of a norm over the head. They may be null.
    const float *norm;
    // Radians a position, for each of the `rotated_pairs`.
    const float *frequencies;
    // LongRoPE's frequencies for a long sequence. They may be null.
    const float *long_frequencies;
    u32 rotated_pairs;
    float amplitude;
};

struct Store {
    const Row *rows;
    const Sequence *sequences;
    // A row starts with the query heads, and ends with the keys and then the values.
    float *qkv;
    HeadSteps queries, keys, values;
    // It has no queries, or no keys and values, if those are to be left alone.
    Heads heads;
    Normalization how;
    u32 width;
    u32 layer;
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
    float *x = s.qkv + u64(blockIdx.x) * s.width + (is_query ? head * heads.dim : s.width - (all_heads - head) * heads.dim);
    HeadSteps steps = s.keys;
    if (is_query) steps = s.queries;
    if (is_value) steps = s.values;
    if (steps.long_frequencies && s.sequences[row.sequence].uses_long_rope) steps.frequencies = steps.long_frequencies;
    const HeadNorm normed(x, heads.dim, steps.norm, s.how);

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
    const u32 pairs = steps.rotated_pairs;
    _Pragma("unroll 1") for (u32 i = lane; i < heads.dim / 2; i += WARP) {
        const u32 first = i < pairs ? i : 2 * i, second = i < pairs ? i + pairs : 2 * i + 1;
        const float a = normed[first], b = normed[second];
        float sine = 0.0f, cosine = 1.0f;
        if (i < pairs) {
            sin_cos(__fmul_rn(row.position, steps.frequencies[i]), sine, cosine);
            sine *= steps.amplitude, cosine *= steps.amplitude;
        }
        write(first, a * cosine - b * sine), write(second, a * sine + b * cosine);
    }
}

struct Activate {
    const float *input;
    // What the activated numbers multiply. It may be null.
    const float *partners;
    Operand output;
    u32 input_stride;
    u32 partner_stride;
    u32 width;
    Activation function;
    float scale;
    u32 unused;
};

// For gates and partners that do not meet in one product.
KERNEL(THREADS) activate_rows(Activate a) {
    const u32 row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= a.width) return;
    const float partner = a.partners ? a.function.gated_input(a.partners[u64(row) * a.partner_stride + column]) : 1.0f;
    a.output.write(row, column, a.function(a.input[u64(row) * a.input_stride + column]) * partner * a.scale);
}

struct Rescale {
    float *rows;
    // One number that multiplies the rows. If it is null, they are soft-capped instead.
    const float *factor;
    u32 width;
    float cap;
};

KERNEL(THREADS) rescale_rows(Rescale r) {
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= r.width) return;
    float &x = r.rows[u64(blockIdx.x) * r.width + column];
    x = r.factor ? x * *r.factor : r.cap * tanh_by_sigmoid(x / r.cap);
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
