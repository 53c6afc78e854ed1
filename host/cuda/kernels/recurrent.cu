// The mixers that keep a state of fixed size instead of keys and values.
//
// A state holds f32, and a token goes through the same arithmetic wherever its chunk starts, so a row's result does
// not depend on the batch. A state counts as zero at position 0.
#include "activation.cuh"
#include "batch.cuh"
#include "normalization.cuh"
#include "operand.cuh"

constexpr u32 THREADS = 128;

struct Convolution {
    const Row *rows;
    const Sequence *sequences;
    const float *input;
    // A row for each tap, oldest first.
    const float *weights;
    // It may be null.
    const float *bias;
    // Rows of `channels`. If it is null, a row of the input holds LFM2's b, c and x, and c * conv(b * x) goes to `gated`.
    float *output;
    Operand gated;
    // The state is a row for each earlier token that is read, oldest first.
    u64 state_offset;
    u32 input_stride;
    u32 channels;
    u32 taps;
    u32 activates;
    Activation activation;
    u32 unused;
};

// A thread takes one channel of one row. The first rows of a sequence read its state, so the thread of the very first
// takes them all, and can then overwrite the state.
KERNEL(THREADS) convolve(Convolution c) {
    const u32 channel = blockIdx.y * THREADS + threadIdx.x;
    const Row row = c.rows[blockIdx.x];
    if (channel >= c.channels || !row.pages) return;
    const Sequence sequence = c.sequences[row.sequence];
    const int kept = c.taps - 1, own = blockIdx.x - sequence.first_row;
    if (own > 0 && own < kept) return;

    float *state = sequence.state + c.state_offset + channel;
    const auto columns = [&](int token) { return c.input + u64(sequence.first_row + token) * c.input_stride + channel; };
    const auto input = [&](int token) {
        if (token < 0) return sequence.position == 0 ? 0.0f : state[u64(kept + token) * c.channels];
        return c.output ? columns(token)[0] : __fmul_rn(columns(token)[0], columns(token)[2 * c.channels]);
    };
    const int end = max(own + 1, min(kept, int(sequence.rows)));
    _Pragma("unroll 1") for (int token = own; token < end; token++) {
        float sum = c.bias ? c.bias[channel] : 0.0f;
        _Pragma("unroll 4") for (int tap = 0; tap <= kept; tap++) {
            sum = fmaf(input(token - kept + tap), c.weights[u64(tap) * c.channels + channel], sum);
        }
        if (c.activates) sum = c.activation(sum);
        if (c.output) {
            c.output[u64(sequence.first_row + token) * c.channels + channel] = sum;
        } else {
            c.gated.write(sequence.first_row + token, channel, sum * columns(token)[c.channels]);
        }
    }
    if (own > 0) return;
    // After a short chunk some of the old state stays, and moves towards the start.
    _Pragma("unroll 1") for (int i = 0; i < kept; i++) state[u64(i) * c.channels] = input(int(sequence.rows) - kept + i);
}

struct DeltaNet {
    const Row *rows;
    const Sequence *sequences;
    // The rows that the host's `DeltaHeads` describes.
    const float *projected;
    // Their queries, keys and values after the convolution.
    const float *convolved;
    const float *decay_rates;
    const float *decay_biases;
    const float *norm_weights;
    // The heads' results before the norm.
    float *recalled;
    Operand output;
    // For each value head and each dimension of a value, the state has a number for each dimension of a key.
    u64 state_offset;
    Normalization how;
    u32 key_heads;
    u32 value_heads;
    u32 key_dim;
    u32 value_dim;
    u32 is_tiled;
    float length_epsilon;

    INLINE u32 value_width() const { return value_heads * value_dim; }
    INLINE u32 qkv_width() const { return 2 * key_heads * key_dim + value_width(); }
    INLINE u32 key_head(u32 head) const { return is_tiled ? head % key_heads : head / (value_heads / key_heads); }

    // After the gates come the logits of the learning rates, and then the time steps.
    INLINE const float *gates(u32 row) const {
        return projected + u64(row) * (qkv_width() + value_width() + 2 * value_heads) + qkv_width();
    }
};

// This many lanes share the state of one dimension of a value, and each holds so many pairs of it in registers. The
// host's `recurrent.rs` has the same sizes.
constexpr u32 STATE_LANES = 8, LANE_PAIRS = 8;

// A lane's part of a query, of a key or of the state. It is zero past the end of a key.
struct KeyPart {
    Vector<float, 2> pairs[LANE_PAIRS] = {};

    static INLINE u32 column(u32 pair) { return 2 * (pair * STATE_LANES + threadIdx.x % STATE_LANES); }
    INLINE float &operator[](u32 i) { return pairs[i / 2].at[i % 2]; }

    INLINE void read(const float *numbers, u32 dim) {
        UNROLL for (u32 i = 0; i < LANE_PAIRS; i++) {
            if (column(i) < dim) pairs[i] = load<float, 2>(numbers + column(i));
        }
    }

    INLINE void write(float *numbers, u32 dim) const {
        UNROLL for (u32 i = 0; i < LANE_PAIRS; i++) {
            if (column(i) < dim) *reinterpret_cast<Vector<float, 2> *>(numbers + column(i)) = pairs[i];
        }
    }

    // The whole warp must call it.
    INLINE float dot(const KeyPart &other) const {
        float sums[2] = {};
        UNROLL for (u32 i = 0; i < 2 * LANE_PAIRS; i++) {
            sums[i % 2] = fmaf(pairs[i / 2].at[i % 2], other.pairs[i / 2].at[i % 2], sums[i % 2]);
        }
        return reduce_warp<STATE_LANES>(sums[0] + sums[1], Sum());
    }
};

// The gated delta rule. The dimensions of a value do not affect each other, so a block takes a few of them, for one
// head of one sequence, through all the sequence's rows. The state is read and written once.
KERNEL(THREADS) delta_rule(DeltaNet d) {
    const Sequence sequence = d.sequences[blockIdx.x];
    if (sequence.rows == 0) return;
    const u32 head = blockIdx.y, own_dim = (blockIdx.z * THREADS + threadIdx.x) / STATE_LANES;
    // Lanes past the end of a value take part in the shuffles, but touch no state and write nothing.
    const bool exists = own_dim < d.value_dim;
    const u32 column = head * d.value_dim + (exists ? own_dim : 0), key_at = d.key_head(head) * d.key_dim;
    const float decay_rate = d.decay_rates[head], decay_bias = d.decay_biases[head];

    struct {
        KeyPart query, key;
        float value, rate_logit, step;
    } next;
    const auto read_ahead = [&](u32 row) {
        const float *qkv = d.convolved + u64(row) * d.qkv_width(), *scalars = d.gates(row) + d.value_width();
        next.query.read(qkv + key_at, d.key_dim);
        next.key.read(qkv + d.key_heads * d.key_dim + key_at, d.key_dim);
        next.value = qkv[2 * d.key_heads * d.key_dim + column];
        next.rate_logit = scalars[head], next.step = scalars[d.value_heads + head];
    };
    read_ahead(sequence.first_row);
    float *saved = sequence.state + d.state_offset + u64(column) * d.key_dim;
    KeyPart state;
    if (exists && sequence.position > 0) state.read(saved, d.key_dim);

    _Pragma("unroll 1") for (u32 row = sequence.first_row, end = row + sequence.rows; row < end; row++) {
        auto token = next;
        if (row + 1 < end) read_ahead(row + 1);
        const float step = token.step + decay_bias;
        const float decay = expf(__fmul_rn(decay_rate, __fadd_rn(fmaxf(step, 0.0f), log1pf(expf(-fabsf(step))))));
        const float key_scale = rsqrtf(token.key.dot(token.key) + d.length_epsilon);
        const float query_scale = rsqrtf((token.query.dot(token.query) + d.length_epsilon) * d.key_dim);

        const float error = fmaf(state.dot(token.key), -decay * key_scale, token.value);
        const float correction = error * times_sigmoid(key_scale, token.rate_logit);
        UNROLL for (u32 i = 0; i < 2 * LANE_PAIRS; i++) state[i] = fmaf(token.key[i], correction, state[i] * decay);
        const float result = state.dot(token.query) * query_scale;
        if (exists && threadIdx.x % STATE_LANES == 0) d.recalled[u64(row) * d.value_width() + column] = result;
    }
    if (exists) state.write(saved, d.key_dim);
}

// A warp normalizes one head's result for one row, gates it, and rounds it for the product that follows.
KERNEL(THREADS) delta_output(DeltaNet d) {
    const u32 row = blockIdx.x, head = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP, first = head * d.value_dim;
    if (head >= d.value_heads || !d.rows[row].pages) return;
    const HeadNorm normed(d.recalled + u64(row) * d.value_width() + first, d.value_dim, d.norm_weights, d.how);
    _Pragma("unroll 1") for (u32 i = threadIdx.x % WARP; i < d.value_dim; i += WARP) {
        const float gate = d.gates(row)[first + i];
        d.output.write(row, first + i, normed[i] * times_sigmoid(gate, gate));
    }
}
